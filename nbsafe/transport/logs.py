"""Loggers and log handlers. They stay in the kernel, and a worker's stand-ins send their records there.

`workers/child/output.py` sends a record along with the token of the logger or handler that is to take it.
"""

from __future__ import annotations

import logging
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.reductions import Reduction, set_attributes
from nbsafe.transport import tokens

# On a stand-in logger: the token of the kernel's object.
TAKER = "_nbsafe_taker"


def reduce_logger(logger: logging.Logger) -> Reduction:
    name = logger.name
    if logger is logging.root or logging.root.manager.loggerDict.get(name) is logger:
        return logging.getLogger, (None if logger is logging.root else name,)
    # It was made directly, so no name leads to it.
    made = type(logger), name, logger.getEffectiveLevel(), vars(logger).get(TAKER) or tokens.token_for(logger)
    stock = vars(logging.Logger(name))
    own = {
        key: value for key, value in vars(logger).items() if key not in stock and origins.is_users_code(type(logger))
    }
    return _logger_for, made, own | {"disabled": logger.disabled}, None, None, set_attributes


def reduce_handler(handler: logging.Handler) -> Reduction:
    token = handler.taker if type(handler) is StandInHandler else tokens.token_for(handler)
    return StandInHandler, (token, handler.level, introspect.instance_dict(handler).get("baseFilename"))


def _logger_for(cls: Any, name: str, level: int, taker: tokens.Token) -> logging.Logger:
    logger: logging.Logger = object.__new__(cls)
    logging.Logger.__init__(logger, name, level)
    # Code that adds a handler only where there is none must not open the log again.
    vars(logger).update({TAKER: taker, "handlers": [logging.NullHandler()]})
    return logger


class StandInHandler(logging.Handler):
    """Hands its records to a handler in the kernel. Closing it leaves that one open."""

    def __init__(self, taker: tokens.Token, level: int, file: str | None) -> None:
        super().__init__(level)
        self.taker, self.baseFilename = taker, file

    def emit(self, record: logging.LogRecord) -> None:
        vars(logger := logging.Logger(record.name))[TAKER] = self.taker
        logger.callHandlers(record)
