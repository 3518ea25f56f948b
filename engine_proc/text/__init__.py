"""Everything about text: tokenizing, chat templates, grammars, stop strings and tool calls."""
