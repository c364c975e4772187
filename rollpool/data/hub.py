"""The files of a dataset on the Hugging Face hub. Each is downloaded when its turn comes."""

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from rollpool.data.files import SUFFIXES, Part, format_of
from rollpool_protocol.errors import UsageError

PREFIX = "hf:"
_SOURCE = re.compile(
    r"hf:(?:/{1,2}datasets/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w.-]*))?"
    r"(?:/(?P<file>.+))?"
)
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|dev)(?![a-z])")
_NOT_DATA = re.compile(r"(^|/)(\.|dataset_(infos?|dict)\.json$|config\.json$)")
_TIMEOUT_S = 10


class _Listing(msgspec.Struct):
    commit: str
    sizes: dict[str, int]
    configs: list[dict[str, Any]]  # From the dataset's card.


def find(source: str, split: str | None, config: str | None) -> list[Part]:
    if not (parts := _SOURCE.fullmatch(source)):
        raise UsageError(f"{source!r} is not a dataset. Write hf:OWNER/NAME[@REVISION][/FILE].")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # Read when the library is imported.
    repo, revision = parts["repo"], parts["revision"]
    if parts["file"]:
        if split or config:
            raise UsageError(f"{source} is one file, and has no split or config.")
        path = _download(repo, revision, parts["file"])
        return [Part(source, path.stat().st_size, lambda: path)]
    listing = _listing(repo, revision)
    return [
        Part(
            f"hf:{repo}/{name}", listing.sizes[name], partial(_download, repo, listing.commit, name)
        )
        for name in _choose(source, listing, split, config)
    ]


def _choose(source: str, listing: _Listing, split: str | None, config: str | None) -> list[str]:
    names = sorted(n for n in listing.sizes if format_of(n) and not _NOT_DATA.search(n))
    if not names:
        raise UsageError(f"{source} has no file that ends in one of {', '.join(SUFFIXES)}.")
    configs = {str(c.get("config_name", "default")): c for c in listing.configs} or {"default": {}}
    usual = [name for name, c in configs.items() if c.get("default") or name == "default"]
    card = configs[_one(source, "config", config, list(configs), usual)]
    folder = f"{card['data_dir'].rstrip('/')}/" if card.get("data_dir") else ""
    entries = card.get("data_files") or "*"
    splits: dict[str, list[str]] = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        given, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else (None, entry)
        for pattern in paths if isinstance(paths, list) else [paths]:
            for name in fnmatch.filter(names, folder + pattern.replace("**/", "*")):
                in_name = _SPLIT_IN_NAME.findall(name.lower()) or ["train"]
                splits.setdefault(given or in_name[-1], []).append(name)
    chosen = splits[_one(source, "split", split, list(splits), [])]
    # Some datasets hold the same rows in two formats.
    formats = [format_of(name) for name in chosen]
    best = ".parquet" if ".parquet" in formats else formats[0]
    return [name for name in dict.fromkeys(chosen) if format_of(name) == best]


def _one(source: str, what: str, asked: str | None, known: list[str], usual: list[str]) -> str:
    if asked in known:
        return asked
    if asked is None and (usual or len(known) == 1):
        return (usual or known)[0]
    problem = f"has no {what} {asked!r}" if asked else f"needs a {what}"
    raise UsageError(f"{source} {problem}. Give --set {what}= one of: {', '.join(known[:60])}.")


def _listing(repo: str, revision: str | None) -> _Listing:
    """From the hub or, with no network, as it was last seen."""
    import huggingface_hub as hub

    folder = hub.cached_assets_path("rollpool", repo, revision or "main")
    saved = folder / "listing-1.json"
    with _explained(repo):
        try:
            info = hub.HfApi().dataset_info(
                repo, revision=revision, files_metadata=True, timeout=_TIMEOUT_S
            )
        except Exception:
            with suppress(OSError, msgspec.DecodeError):
                return msgspec.json.decode(saved.read_bytes(), type=_Listing)
            raise
    listing = _Listing(
        info.sha or revision or "main",
        {file.rfilename: file.size or 0 for file in info.siblings or ()},
        (info.card_data.get("configs") if info.card_data else None) or [],
    )
    with suppress(OSError):
        draft = folder / f"listing.{os.getpid()}"
        draft.write_bytes(msgspec.json.encode(listing))
        draft.replace(saved)
    return listing


def _download(repo: str, revision: str | None, file: str) -> Path:
    import huggingface_hub as hub

    which: dict[str, Any] = {"repo_type": "dataset", "revision": revision}
    with _explained(f"{file} of {repo}"):
        if isinstance(cached := hub.try_to_load_from_cache(repo, file, **which), str):
            return Path(cached)
        # Fails at once on a machine with no network, where a download would retry for 25 s.
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, **which), timeout=_TIMEOUT_S)
        return Path(hub.hf_hub_download(repo, file, **which))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its HTTP library, and so its errors, change between versions.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"cannot get {what} from the Hugging Face hub ({cause}). Check the name, the network "
            "and HF_TOKEN, or name a local copy with --set path=FILE."
        ) from None
