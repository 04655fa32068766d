"""The actors' step loops run on their own threads, so that Ray's calls still get through."""

import logging
import os
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)


def end_process() -> None:
    """That closes its sockets, which is how its peers find out."""
    os._exit(1)


def run_for_life(name: str, loop: Callable[[], None]) -> None:
    """The process ends with the loop."""

    def run() -> None:
        try:
            loop()
        except ConnectionError as error:
            logger.info("%s stops: %s", name, error)
        except BaseException:
            logger.exception("%s failed", name)
        end_process()

    threading.Thread(target=run, name=name, daemon=True).start()
