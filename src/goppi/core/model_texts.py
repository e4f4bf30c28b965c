"""What goppi says to the model about a run: its instructions, the request for a summary, and why a call did not run.

A tool's own texts, and the excerpt of a large result, are with their code in `tools` and `toolsets`.
"""

LITERAL_ARGUMENTS = "In tool arguments, write Korean and other non-ASCII text literally, never as \\u escapes."
OUTPUT_SCHEMA = "Your final reply must be only a JSON value, with no code fence, that matches this schema: {schema}"

SUMMARISE = (
    "You have reached the turn limit and can call no more tools. "
    "Summarise what you did, what you found and what is left to do."
)
GO_ON = "Continue with the task. You may call tools."
CONTINUE_TEXT = "Your reply was cut off. Continue exactly where it stopped, and repeat nothing."
BE_SHORTER = (
    "Your reply was too long and was discarded; no tool ran. Try again with a shorter one, or in smaller steps."
)
EMPTY_REPLY = "Your reply was empty. Give your final answer now."
BAD_OUTPUT = "Your reply does not match the required schema: {problem}\nReply again with corrected JSON only."

COMPACT = (
    "This conversation is about to be replaced by your summary of it, so call no tool and write that summary now. "
    "Keep all that is needed to finish the task: the user's requests and constraints, what has been done (above all, "
    "actions with side effects, which must not be repeated), exact ids, names, numbers and handles of stored results, "
    "what was learnt, and what is left to do. Keep the user's language."
)
SUMMARY_OPENING = "A summary of the conversation so far:\n\n"
AFTER_SUMMARY = "The earlier conversation was summarised to save room. Go on from there."
TASK_FOLLOWS = f"{AFTER_SUMMARY} The task, as it was given:"
UNLOADED = "(Tools were loaded here. The tools have changed since; search again if you need them.)"
UNKNOWN_REFERENCE = "The call ran, but its result refers to a tool that does not exist here: {name!r:.200}"

NO_OUTPUT = "(no output)"
UNCHANGED = (
    "Note: this call gave the same result as last time. Use that result or try something else; "
    "the run will be stopped if the repeats go on."
)
HELD = (
    "Not run: you already made this exact call. If it really has to happen twice, call it again. "
    "The first call returned:\n{result}"
)
STUCK = "Not run: this exact call has already run twice with the same result."
UNKNOWN_OUTCOME = (
    "The outcome is unknown: {cause}. The call may or may not have taken effect. "
    "Check with another tool before you rely on it or repeat it."
)
UNSEEN_EFFECTS = (
    "An earlier reply of yours was lost, and it may have called tools on an MCP server. "
    "Check what has been done before you make a call that changes anything."
)
NO_SUCH_TOOL = "There is no tool named {name!r} here. The tools are: {names}."
NOT_AN_OBJECT = "Not run: the arguments are not a valid JSON object: {text:.500}"
INVALID_ARGUMENTS = "Not run: invalid arguments. {problem}"
UNCHECKED_ARGUMENTS = "Not run: the arguments could not be checked. {problem}"
READ_BECAME_WRITE = "Not run: a hook turned a read into a write."
TIMED_OUT = "The tool timed out after {seconds:g} seconds."
UNSENDABLE_RESULT = "The call ran, but its result cannot be sent: {problem}"
DENIED = "Not run: the call was denied{reason}"
SKIPPED = "Not run: the run ended before this call was made."
CHILD_UNFINISHED = "The subagent did not finish: {detail}"
CHILD_CHANGES = "\nIt had begun calls that change things, so check before you repeat the task: {changes}."
CHILD_PARTIAL = "\nThe last that it wrote, which is not an answer:\n{text}"
EMPTY_TASK = "Not run: the task is empty."
TOO_DEEP = "Not run: subagents may be nested {depth} deep. Do this part yourself."
WITHHELD = "The call ran, but its result was withheld because a check on it failed."

REMOVED = "[The {what} that was here has been removed: {why}. Go on without it, or get it in another form.]"
REMOVED_RESULT = (
    "[The result of this call has been removed: {why}. "
    "Any effect of the call stands, so do not repeat it. Go on without the result, or get it in another form.]"
)
REMOVED_ARGUMENTS = {"note": "The arguments of this call have been removed from the history. The call stands."}
NEW_CONTAINER = "The code execution container has expired. Its files and variables are gone, and you get a new one."
ONLY_THINKING = "(This reply held only thinking, which has been removed.)"
