"""Between text and tokens: tokenizing, chat templates, stops, reasoning and tool calls."""
