import sys
from importlib.machinery import PathFinder
from pathlib import Path


class InstalledKernels:
    """Transformers imports a package named kernels, which the checkout's folder would hide."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "kernels":
            return None
        root = Path(__file__).resolve().parents[1]
        return PathFinder.find_spec(name, [p for p in sys.path if Path(p).resolve() != root])


sys.meta_path.insert(0, InstalledKernels)
