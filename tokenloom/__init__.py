"""tokenloom: LLM serving on Ray Serve. Importing it loads neither torch nor Ray."""

from tokenloom.engine.config import Config
from tokenloom.engine.errors import ConfigError, RequestError
from tokenloom.engine.llm import LLM
from tokenloom.engine.request import Request
from tokenloom.engine.results import Result, State

__all__ = ["LLM", "Config", "ConfigError", "Request", "RequestError", "Result", "State"]
