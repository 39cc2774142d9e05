"""Defines PromptFormat: a chat template as a model card shows it, and as Ollama needs it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PromptFormat:
    example: str | None = None  # the prompt for a system message and a user's, with placeholders
    go_template: str | None = None
    without_template: str | None = None  # why the chat template has no Go form
    without_tools: str | None = None  # why the Go form lacks the tools that the chat template takes
