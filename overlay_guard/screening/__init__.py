"""Screening of a reply's tool calls: the copy check, the tool-call policy and follow-up turns."""

from overlay_guard.screening.follow_up import ReplyScreener
from overlay_guard.screening.screen import screen_reply

__all__ = ["ReplyScreener", "screen_reply"]
