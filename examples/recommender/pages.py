"""Sharing a cache's pages among users."""

from collections import OrderedDict
from dataclasses import dataclass, field


class CacheTooSmallError(ValueError):
    pass


@dataclass
class Lease:
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of the user's tokens they hold


class PageAllocator:
    """When pages run out, it takes back all those of the least recently served user."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self._free = list(range(pages))
        self._leases: OrderedDict[int, Lease] = OrderedDict()  # the least recent first

    def reserve(self, user: int, tokens: int) -> Lease:
        """Gives the user room for that many tokens in all, or raises and changes nothing."""
        needed = -(-tokens // self.page_size)
        if needed > self.pages:
            raise CacheTooSmallError(
                f"user {user} needs {needed} pages for {tokens} tokens, and the cache has {self.pages}"
            )
        lease = self._leases.setdefault(user, Lease())
        self._leases.move_to_end(user)
        while len(lease.pages) < needed:
            if self._free:
                lease.pages.append(self._free.pop())
            else:
                self.evict(next(iter(self._leases)))
        return lease

    def evict(self, user: int) -> None:
        """The pages need no clearing, since attention reads only what their next user has written."""
        self._free += self._leases.pop(user, Lease()).pages
