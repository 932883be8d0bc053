"""icefall's recipes share scripts through symlinks. An edit goes only to a file that was named."""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path


def location(path: Path) -> Path:
    """The absolute path of a file or of a symlink itself."""
    return path.parent.resolve() / path.name


def link_chain(path: Path) -> list[Path]:
    """The path's location, and each that it leads to, up to the real file."""
    chain = [location(path)]
    while chain[-1].is_symlink() and chain.count(chain[-1]) == 1:
        chain.append(location(chain[-1].parent / chain[-1].readlink()))
    return chain


def file_to_edit(path: Path, named: Collection[Path]) -> Path:
    """A symlink's target if that is among the named locations; otherwise the path's own."""
    return next((step for step in link_chain(path)[::-1] if step in named), location(path))


def links_to(file: Path) -> list[Path]:
    """The symlinks in the recipes around a location that lead to it, or through it."""
    egs = _egs(file)
    root, pattern = (egs, "*/*/*/*.py") if egs else (file.parent.parent, "*/*.py")
    links = _symlinks(root, pattern).get(file.resolve(), ())
    return sorted({location(link) for link in links if file in link_chain(link)[1:]})


def links_to_redirect(file: Path) -> dict[Path, str]:
    """Before a symlink becomes a copy: the links to it, with targets that keep them as they are."""
    if not file.is_symlink():
        return {}
    target = link_chain(file)[1]
    direct = [link for link in links_to(file) if link_chain(link)[1] == file]
    return {link: os.path.relpath(target, link.parent) for link in direct}


def is_in_a_linked_recipe(path: Path) -> bool:
    """Whether the file's whole folder is a symlink to another recipe."""
    egs = _egs(location(path.parent))
    return path.parent.is_symlink() and egs is not None and egs == _egs(location(path))


def _egs(path: Path) -> Path | None:
    return next((up for up in path.parents if up.name == "egs"), None)


@lru_cache(maxsize=None)
def _symlinks(root: Path, pattern: str) -> dict[Path, list[Path]]:
    """By the real file that they lead to."""
    found: dict[Path, list[Path]] = {}
    try:
        for link in filter(Path.is_symlink, root.glob(pattern)):
            found.setdefault(Path(os.path.realpath(link)), []).append(link)
    except OSError:  # a folder of someone else's
        pass
    return found
