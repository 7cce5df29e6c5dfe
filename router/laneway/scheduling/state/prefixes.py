"""Names the prefixes of a prompt by hashes that every replica agrees on."""

from collections.abc import Sequence

from xxhash import xxh3_64, xxh3_64_intdigest

from laneway.core.prompt_media import NO_MEDIA, PromptMedia

# A block of a prompt is at least this many bytes, and grows with the prompt before it: by an eighth
# up to 4 KB, which is about what an agent's turn adds, and then by a 128th. 250 KB have 77.
MIN_BLOCK_BYTES, USUAL_BLOCK_BYTES = 512, 4096

#: Growing prefixes of a prompt: the length of each in bytes, and a hash of it.
Prefixes = Sequence[tuple[int, int]]
#: The parts between those prefixes' ends: the hash and the tokens of each.
Blocks = Sequence[tuple[int, int]]


def hash_name(*words: str) -> int:
    return xxh3_64_intdigest(repr(words).encode(errors="backslashreplace"))


def hash_prefixes(prompt: bytes, owner: tuple[str, str], media: PromptMedia = NO_MEDIA) -> Prefixes:
    """Hashes a prompt's whole blocks. Nothing is shared between owners: a tenant and a model.

    Lengths count each image or the like at its estimated size, and no block ends inside one.
    """
    if (size := len(prompt) + media.size) < MIN_BLOCK_BYTES:
        return []
    hasher, view = xxh3_64(seed=hash_name(*owner)), memoryview(prompt)
    prefixes, end, hashed, media_bytes = [], 0, 0, 0
    ahead = list(reversed(media.spans))
    while (end := block_end(end)) <= size:
        while ahead and ahead[-1].start <= end:
            span = ahead.pop()
            end, media_bytes = max(end, span.end), media_bytes + span.end - span.start
        hasher.update(view[hashed : end - media_bytes])
        prefixes.append((end, hasher.intdigest()))
        hashed = end - media_bytes
    return prefixes


def block_end(start: int) -> int:
    """Returns where the block that begins at this byte ends. Blocks grow with the prompt."""
    size = min(start // 8, USUAL_BLOCK_BYTES)
    return start + max(MIN_BLOCK_BYTES, size, start // 128)


def blocks_of(prefixes: Prefixes, prompt_bytes: int, prompt_tokens: int) -> Blocks:
    blocks, before = [], 0
    for end, key in prefixes:
        upto = min(prompt_tokens, end * prompt_tokens // max(1, prompt_bytes))
        blocks.append((key, upto - before))
        before = upto
    return blocks


class BlockSet:
    """The blocks of several prompts. One that they share counts once."""

    def __init__(self) -> None:
        #: How many tokens more they would take if nothing were shared.
        self.shared_tokens = 0
        #: By hash: its tokens, and how many prompts hold it.
        self.held: dict[int, list[int]] = {}

    def add(self, blocks: Blocks) -> None:
        for key, tokens in blocks:
            if entry := self.held.get(key):
                entry[1] += 1
                self.shared_tokens += entry[0]
            else:
                self.held[key] = [tokens, 1]

    def remove(self, blocks: Blocks) -> Blocks:
        """Takes out one prompt, and returns the blocks that no other holds, from the last."""
        freed = []
        for key, _ in reversed(blocks):
            tokens, holders = entry = self.held[key]
            if holders > 1:
                entry[1] -= 1
                self.shared_tokens -= tokens
            else:
                del self.held[key]
                freed.append((key, tokens))
        return freed
