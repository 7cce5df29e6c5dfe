"""What each finish reason that servers send means, in the terms of the OpenAI API."""

from laneway.adapter import BackendError, BadReply, ContextTooLong

MAX_REASON_CHARS = 100

_FULL_CONTEXT = "model_length model_context_window_exceeded context_length_exceeded"
_MEANINGS: dict[str | type[BackendError], str] = {
    # The choice goes on.
    "": "null none",
    "stop": "stop eos eos_token end end_turn endturn stop_sequence complete completed normal",
    "length": "length max_tokens max_output_tokens max_length token_limit time_limit repetition"
    f" pause_turn incomplete {_FULL_CONTEXT}",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "content_filter": "content_filter content_filtered sensitive refusal safety recitation"
    " language blocklist blacklist prohibited_content spii model_armor image_safety"
    " image_prohibited_content image_recitation guardrail_intervened error_toxic",
    # The server failed.
    BackendError: "error network_error server_error internal_error engine_overloaded"
    " insufficient_system_resource error_limit failed timeout",
    # This one reply did.
    BadReply: "abort aborted cancelled canceled other function_call_filter malformed_function_call"
    " malformed_response malformed_tool_use malformed_model_output unexpected_tool_call"
    " too_many_tool_calls missing_thought_signature",
}
_BY_WORD = {word: means for means, words in _MEANINGS.items() for word in words.split()}


def read_finish_reason(given: str, has_output: bool) -> str:
    """Returns `stop`, `length`, `tool_calls`, `content_filter` or nothing, or raises a failure."""
    given = given[:MAX_REASON_CHARS]
    word = given.partition(":")[0].strip().lower()  # Gemini adds its own reason after a colon.
    if not has_output and word in _FULL_CONTEXT.split():
        raise ContextTooLong("the backend rejected the request", detail="the context is full")
    if (means := _BY_WORD.get(word)) is None:
        # An unknown reason is no ground to throw an answer away, nor to pass off none as one.
        means = "stop" if has_output and "error" not in word and "fail" not in word else BadReply
    if isinstance(means, str):
        return means
    raise means("it aborted the reply", detail=f"its finish reason is {given}")
