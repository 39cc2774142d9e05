"""Defines PromptFormat: a chat template as a model card shows it, and as Ollama needs it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PromptFormat:
    example: str | None = None  # the prompt for a system message and a user's, with placeholders
    go_template: str | None = None
    without_template: str | None = None  # why the chat template has no Go form
    without_tools: str | None = None  # why the Go form lacks the tools that the chat template takes
    edits_messages: bool = False  # whether the chat template changes a message by what it says

    @property
    def limits(self) -> list[str]:
        """Return a sentence for each thing that the Go form leaves out."""
        tools = f"In Ollama it takes no tools, because of how its chat template writes them: {self.without_tools}."
        edits = "Its chat template edits some messages, as by dropping earlier reasoning. Ollama sends them unedited."
        return [tools] * bool(self.without_tools) + [edits] * self.edits_messages
