"""Model runners, which compute a batch's logits. The batch is an argument, never a global."""
