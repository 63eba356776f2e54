"""The folders of a flat list of names, such as the keys of a bucket or the members of an archive."""

from collections.abc import Mapping

from tensordrift.storage.records import Place

Tree = dict[str, dict[str, Place | None]]  # each folder's entries, by its full path; None stands for a folder


def tree_of(root: str, entries: Mapping[str, Place | None]) -> Tree:
    """Return the tree of paths inside `root`. Some tools mark a folder with an object of its name, which is dropped."""
    tree: Tree = {root: {}}
    for inner, place in entries.items():
        folder, _, name = (path := f"{root}/{inner}").rpartition("/")
        _add_folder(tree, folder if place else path)
        if path not in tree:
            tree[folder][name] = place
    return tree


def _add_folder(tree: Tree, path: str) -> None:
    inner: dict[str, Place | None] = {}
    while path not in tree:
        tree[path] = inner
        path, _, name = path.rpartition("/")
        inner = {name: None}
    tree[path] |= inner
