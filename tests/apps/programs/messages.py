"""Messages that a receiver can check by their place in the sequence."""

import random
from collections.abc import Iterator

SIZE = 16 * 1024
_NOISE = random.Random(0).randbytes(2 * SIZE)


def there_and_back(work_bytes: int | str) -> Iterator[bytes]:
    """As many as make that many bytes when each travels twice."""
    for number in range(int(work_bytes) // (2 * SIZE)):
        yield _NOISE[number % SIZE :][:SIZE]
