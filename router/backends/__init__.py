"""Engine handles: all that an actor sees of the thing that runs its model."""
