"""Speech in each common format, made by espeak-ng and ffmpeg."""

import subprocess

SENTENCE = "Please tell me what the weather will be like in the city tomorrow morning."
#: What ffmpeg is told for each. A browser writes its WebM as it records, so with no duration.
FORMATS = {name: [] for name in ("wav", "mp3", "m4a", "ogg", "flac")} | {
    "webm": ["-c:a", "libopus", "-live", "1"]
}


def record(path, text=SENTENCE, voice="en-us"):
    """Writes a recording in the format of the path's extension, and returns the path."""
    spoken = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text])
    options = FORMATS[path.suffix[1:]]
    command = ["ffmpeg", "-v", "error", "-y", "-i", "-", "-ar", "16000", *options, path]
    subprocess.run(command, input=spoken, check=True)
    return path
