"""Public data sets by name: from the folder in `SEQJAX_DATA_DIR`, else downloaded once and checksummed."""

import os
from pathlib import Path
from typing import NamedTuple


class Dataset(NamedTuple):
    """Where a data set is published, and whose work it is."""

    url: str
    files: dict[str, tuple[str, str]]  # split: (file name, SHA-256)
    credit: str


def _treebank(release: str, prefix: str, credit: str, **checksums: str) -> Dataset:
    files = {split: (f"{prefix}-ud-{split}.conllu", checksum) for split, checksum in checksums.items()}
    return Dataset(f"https://raw.githubusercontent.com/UniversalDependencies/{release}/", files, credit)


DATASETS = {
    "ud-english-ewt": _treebank(
        "UD_English-EWT/r2.16",
        "en_ewt",
        "UD English EWT 2.16, by Silveira et al. (2014) and the UD annotators, CC BY-SA 4.0",
        train="3fb78e2b55482c8ee00caa653af436c88c9e5bc9a73ce26e4ae3ddc79d2b7e7b",
        dev="531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6",
        test="e266e515a0a7547657ed3d90d9ba46487d6bd251f27ad4269d4e8a427c8555cd",
    ),
    "ud-korean-gsd": _treebank(
        "UD_Korean-GSD/r2.10",
        "ko_gsd",
        "UD Korean GSD 2.10, by McDonald et al. (2013) and Chun et al. (2018), CC BY-SA 4.0",
        train="2ed449cf0a91283c526fab93e0cb89736eb4fecaa9d0ed7b45ecf4fb14e3faa0",
        dev="e5fb7a0fef26f7172751b2791112bbc9ae560940e4f1250b6a33f25716b5bbca",
        test="875b8cf2223767c44c641c63a87fe266725c3e5ff0d7080732f7d5ba98eb4a19",
    ),
}


def dataset_files(name: str) -> dict[str, Path]:
    """The file of each split (`"train"`, `"dev"`, `"test"`) of a data set in `DATASETS`.

    If `SEQJAX_DATA_DIR` is set, they are `$SEQJAX_DATA_DIR/<name>/<file>`, plain or with `.gz`, and the
    network is never used. Otherwise they are downloaded into the user's cache folder.
    """
    if name not in DATASETS:
        raise ValueError(f"The data set must be one of {', '.join(DATASETS)}, got {name!r}.")
    dataset, root = DATASETS[name], os.environ.get("SEQJAX_DATA_DIR")
    return {
        split: _find(dataset.url + file, Path(root, name, file).expanduser())
        if root
        else _download(dataset.url + file, checksum, Path(name, file))
        for split, (file, checksum) in dataset.files.items()
    }


def _find(url: str, path: Path) -> Path:
    for candidate in (path, path.with_name(path.name + ".gz")):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(
        f"SEQJAX_DATA_DIR is set, but there is no {path} (or .gz). Save {url} there, "
        "or unset SEQJAX_DATA_DIR to have it downloaded."
    )


def _download(url: str, checksum: str, relative: Path) -> Path:
    import pooch  # slow to import, and needed only here

    path = Path(pooch.os_cache("seqjax"), relative)
    try:
        return Path(pooch.retrieve(url, f"sha256:{checksum}", fname=path.name, path=path.parent))
    except (OSError, ValueError) as error:  # pooch reports a wrong checksum as a ValueError
        cause = type(error).__name__ if isinstance(error, OSError) else "wrong checksum"
        raise OSError(
            f"Could not download {url} ({cause}). Save that file as {path}, "
            f"or as DIR/{relative.as_posix()} and set SEQJAX_DATA_DIR=DIR."
        ) from error
