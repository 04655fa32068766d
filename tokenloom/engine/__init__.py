"""The engine: everything between a request and its tokens, without Ray."""
