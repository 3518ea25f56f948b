"""One actor for each model, and the steps of its life: load, reload, unload."""
