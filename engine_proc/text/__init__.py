"""Tokenizing and detokenizing, stop strings, penalties, logprobs and grammars."""
