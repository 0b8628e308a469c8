"""Works out from a prompt which marks its reply may hold, and how much of the reply the prompt has written."""

from msgspec import Struct

from shardline_core.tokenizer.conversation import Conversation, ToolUse
from shardline_core.tokenizer.styles import MARK, START, Style
from shardline_core.tokenizer.tokenizer import Tokenizer

Pair = tuple[str, str]  # an opener and a closer

THOUGHT_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
# These count only if the template has asked for them in the prompt, since a reply could hold them by chance.
THOUGHT_PHRASES = ("Here is my thought process:", "Here is my response:")  # Granite 3.2's
ANSWER_MARKS = ("<response>", "</response>")  # Granite 3.3's, around the content that follows its thoughts
_ENDING = 256  # the characters at a prompt's end in which a template may open a thought


class ReplySyntax(Struct, frozen=True, kw_only=True):
    """Describes what one reply may hold besides its content, and how the model marks it."""

    style: Style
    use: ToolUse | None
    enforced: bool  # a grammar shapes its calls
    structured: bool  # a grammar shapes its content, so nothing in that is a mark
    thoughts: Pair | None  # the marks around them
    wrapper: tuple[str, ...]  # the marks, if any, around the content that follows them
    marks: tuple[str, ...]  # all of these, and those of the calls
    special: dict[str, int]  # those of the marks that are special tokens
    prefix: str  # the start of the reply, which the prompt holds


def reply_syntax(tokenizer: Tokenizer, conversation: Conversation, prompt: str, structured: bool) -> ReplySyntax | None:
    """Returns the syntax of the reply to a conversation rendered as `prompt`, or None if it is all content."""
    template, use, added = tokenizer.template(conversation), conversation.use, tokenizer.vocabulary.added
    style = template.style
    enforced = bool(use and (use.required or structured or any(tool.strict for tool in use.tools)))
    # A model that has made calls may go on when it has no tools any more. Such a call becomes content, without marks.
    if not use and (style.channels or (not structured and any(each.tool_calls for each in conversation.messages))):
        use = ToolUse(())
    known = (marks for marks in THOUGHT_MARKS if any(mark in template.source or mark in added for mark in marks))
    asked = [marks for marks in (THOUGHT_PHRASES, ANSWER_MARKS) if marks[0] in template.source and marks[0] in prompt]
    thoughts = THOUGHT_PHRASES if THOUGHT_PHRASES in asked else style.thoughts or next(known, None)
    prefix = _continued(conversation, prompt, thoughts)
    if style.channels:
        role, found, rest = prompt.rpartition(START)[2].partition("assistant")
        thoughts, prefix = None, rest if found and not role else ""
    elif thoughts:
        ending = prompt[: len(prompt) - len(prefix)][-_ENDING:]
        if not ending.rstrip().endswith(thoughts[1]):  # which is how a template turns thinking off
            prefix = _open_thought(conversation, ending.removesuffix(style.label), thoughts, added) + prefix
        elif structured and thoughts[0] not in prefix:
            thoughts = None
        else:
            prefix = "".join(thoughts) + prefix
    if not (use or thoughts or style.wrapper):
        return None
    wrapper = ANSWER_MARKS if thoughts and ANSWER_MARKS in asked else style.wrapper
    marks = (*(thoughts or ()), *wrapper, *(style.marks if use else ()))
    tokens = {*marks, *MARK.findall(" ".join(marks)), style.token if use else ""} & added.keys()
    return ReplySyntax(
        style=style,
        use=use,
        enforced=enforced,
        structured=structured,
        thoughts=thoughts,
        wrapper=wrapper,
        marks=marks,
        special={mark: added[mark] for mark in sorted(tokens) if tokenizer.vocabulary.is_special(added[mark])},
        prefix=prefix,
    )


def _continued(conversation: Conversation, prompt: str, thoughts: Pair | None) -> str:
    """Returns the prompt's ending that is the message to be continued. A template may rewrite or drop its thought."""
    if conversation.continue_final_message:
        content, written = conversation.messages[-1].content, prompt.rstrip()
        for text in (content.strip(), content.rpartition(thoughts[1])[2].strip() if thoughts else ""):
            if text and written.endswith(text):
                return prompt[len(written) - len(text) :]
    return ""


def _open_thought(conversation: Conversation, ending: str, thoughts: Pair, added: dict[str, int]) -> str:
    """Returns the thought that a template has begun at the prompt's ending, if it has."""
    _, opener, thought = ending.rpartition(thoughts[0])
    if not opener or thoughts[1] in thought:
        return ""
    if thought.strip():  # these are a template's first words, unless a message or the end of a turn is among them
        said = [message.content.strip() for message in conversation.messages if message.role != "assistant"][-1:]
        if any(opener in text or text in thought for text in said) or any(token in thought for token in added):
            return ""
    return opener + thought
