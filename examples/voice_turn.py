"""One turn of a voice assistant: it hears a question, answers it, and speaks the answer.

Usage: python examples/voice_turn.py QUESTION.wav ANSWER.mp3

The gateway must serve the models `whisper`, `chat` and `voice`, as in docs/audio.md.
"""

import sys
from pathlib import Path

from laneway.client import Client, GenerateRequest, Message, SpeakRequest, TranscribeRequest


def main(question: Path, answer: Path) -> None:
    with Client() as client, answer.open("wb") as speaker:
        heard = client.transcribe_unary(
            TranscribeRequest(model="whisper", audio=question.read_bytes())
        )
        print(f"{heard.route.backend} heard: {heard.text.strip()}")

        messages = [Message(role="user", content=heard.text)]
        request = GenerateRequest(model="chat", messages=messages, max_tokens=100)
        reply = "".join(response.delta.text for response in client.generate(request))
        print(f"The answer: {reply.strip()}")

        for response in client.speak(SpeakRequest(model="voice", input=reply, voice="alloy")):
            speaker.write(response.audio)  # An assistant would play each piece as it comes.


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
