"""The gRPC calls that transcribe and speak, as the dispatcher's `Caller`."""

from collections.abc import Sequence
from typing import Any

from laneway.core.audio_requests import build_speech_request, build_transcription_request
from laneway.core.errors import InvalidRequest
from laneway.core.events import Delta, Reply
from laneway.core.request import Call, Operation
from laneway.protocols.openai.transcripts import segments_in, told_in
from laneway.servers.grpc.caller import GrpcCaller
from laneway.servers.grpc.replies import fill_finish, whole_response
from laneway.servers.grpc.requests import plain_call, with_extras
from laneway.v1 import inference_pb2 as pb


class TranscribeCaller(GrpcCaller):
    _request: pb.TranscribeRequest
    _Response = pb.TranscribeResponse

    def read(self) -> Call:
        asked = self._request
        if asked.timestamps and self._streaming:
            raise InvalidRequest("timestamps need TranscribeUnary", field="timestamps")
        fields = _given(asked, "language", "prompt", "temperature")
        fields["response_format"] = "verbose_json" if asked.timestamps else "json"
        operation = Operation.TRANSLATION if asked.translate else Operation.TRANSCRIPTION
        request = build_transcription_request(
            asked.model, operation, asked.audio, asked.file_name, with_extras(fields, asked)
        )
        return plain_call(request, asked, self._streaming)

    def deltas(self, deltas: Sequence[Delta]) -> int:
        return self.text("".join(each.text for each in deltas), False)

    def text(self, text: str, is_reasoning: bool) -> int:
        return self._send(pb.TranscribeResponse(text=text))

    def finish(self, reply: Reply) -> None:
        self.route(reply.route)
        fill_finish((message := pb.TranscribeResponse()).finish, reply)
        self._send(message)

    def whole(self, reply: Reply) -> pb.TranscribeUnaryResponse:
        response = pb.TranscribeUnaryResponse(text=reply.choices[0].text)
        if self._request.timestamps:
            response.language = str(told_in(reply.finish).get("language", ""))
            for each in segments_in(reply.finish):
                response.segments.add(
                    start_seconds=each.start, end_seconds=each.end, text=each.text
                )
        return whole_response(response, reply, self.request_id)


class SpeakCaller(GrpcCaller):
    _request: pb.SpeakRequest
    _Response = pb.SpeakResponse

    def read(self) -> Call:
        asked = self._request
        fields = _given(asked, "voice", "speed", "instructions") | {"response_format": asked.format}
        request = build_speech_request(asked.model, asked.input, with_extras(fields, asked))
        return plain_call(request, asked, streaming=True)

    def deltas(self, deltas: Sequence[Delta]) -> int:
        unread_bytes = 0
        for sound in filter(None, (each.sound for each in deltas)):
            message = pb.SpeakResponse(audio=sound.data, media_type=sound.media_type)
            unread_bytes = self._send(message)
        return unread_bytes

    def finish(self, reply: Reply) -> None:
        fill_finish((message := pb.SpeakResponse()).finish, reply)
        self._send(message)


def _given(request: pb.TranscribeRequest | pb.SpeakRequest, *names: str) -> dict[str, Any]:
    return {field.name: value for field, value in request.ListFields() if field.name in names}
