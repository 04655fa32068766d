"""The HTTP API: OpenAI's routes, vLLM's for the tokenizer, and the native one."""
