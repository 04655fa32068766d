"""Text in and out of the model: tokenization, chat templates, tool calls and structured output.

On the way in, `prompts.py` renders a request with `chat_template.py` and encodes it with
`tokenizer.py`, and `grammar/` builds its grammar. On the way out, `detokenizer.py` turns tokens
into text, and `parsing/` splits that into reasoning, content and tool calls.
"""
