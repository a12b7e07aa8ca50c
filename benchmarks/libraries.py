"""Set real libraries up as their manuals say, and compare a dataset's samples with and without spawned workers.

python benchmarks/libraries.py [--late] [LIBRARY ...]

Each library gets a new kernel. A case counts only if its set-up changes the samples. `--late` loads nbsafe after
the set-up. The libraries are in the extras `test`, `ecosystem`, `readers` and `survey`.
"""

from __future__ import annotations

import argparse
import collections
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import HELPERS, IMPORTS, Kernel

# The imports and files, the set-up, and the sample.
CASES = {
    "Pillow": (
        "import io; from PIL import Image, ImageFile; b = io.BytesIO(); Image.effect_noise((64, 64), 9).save(b, 'JPEG'); cut = b.getvalue()[:-300]",
        "ImageFile.LOAD_TRUNCATED_IMAGES = True",
        "Image.open(io.BytesIO(cut)).convert('L').getpixel((0, 0))",
    ),
    "pillow-heif": (
        "import pillow_heif; from PIL import Image; pillow_heif.from_pillow(Image.new('RGB', (16, 16), 'red')).save('a.heic')",
        "pillow_heif.register_heif_opener(thumbnails=False)",
        "Image.open('a.heic').size",
    ),
    "OpenCV": ("import cv2", "cv2.setUseOptimized(False)", "cv2.useOptimized()"),
    "imageio": (
        "import imageio.v3 as iio, imageio; iio.imwrite('a.png', np.zeros((2, 2), 'uint8'))",
        "imageio.config.known_extensions['.scan'] = imageio.config.known_extensions['.png']",
        "'.scan' in imageio.config.known_extensions, iio.imread('a.png').shape",
    ),
    "torchvision": (
        "import torchvision; from torchvision import tv_tensors; from torchvision.transforms import v2\nclass Marked(tv_tensors.TVTensor): pass",
        "@v2.functional.register_kernel('hflip', Marked)\ndef flip(x, *a, **k): return x + 5\ntv_tensors.set_return_type('TVTensor')",
        "(r := v2.functional.hflip(torch.zeros(1, 1, 1).as_subclass(Marked))).item(), type(tv_tensors.Image(torch.ones(1, 1, 1)) + 1).__name__",
    ),
    "MONAI": (
        "import monai",
        "monai.data.set_track_meta(False)",
        "type(monai.transforms.EnsureType()(np.ones(2))).__name__",
    ),
    "librosa": (
        "import librosa",
        "librosa.filters.WINDOW_BANDWIDTHS['hann'] = 2.0",
        "librosa.filters.window_bandwidth('hann')",
    ),
    "soundfile": (
        "import io, soundfile as sf",
        "sf._default_subtypes['WAV'] = 'FLOAT'",
        "sf.default_subtype('WAV')",
    ),
    "jieba": (
        "import jieba; jieba.setLogLevel(60)",
        "jieba.add_word('红色书包', 100000); jieba.del_word('水杯')",
        "jieba.lcut('你的红色书包和水杯')",
    ),
    "NLTK": (
        "import nltk; os.makedirs('extra/corpora'); open('extra/corpora/words.txt', 'w').write('found')",
        "nltk.data.path.append(os.path.abspath('extra'))",
        "nltk.data.load('corpora/words.txt', cache=False)",
    ),
    "emoji": (
        "import emoji",
        "emoji.config.demojize_keep_zwj = False",
        "emoji.demojize('\\U0001F468\\u200d\\U0001F469\\U0001F3FF\\u200d\\U0001F467\\U0001F3FB')",
    ),
    "regex": (
        "import regex",
        "regex._main.DEFAULT_VERSION = regex.VERSION1",
        "bool(regex.match('[[a-z]--[aeiou]]', 'b'))",
    ),
    "transformers": (
        "import transformers",
        "class Mine(transformers.PretrainedConfig): model_type = 'mine'\ntransformers.AutoConfig.register('mine', Mine)",
        "type(transformers.AutoConfig.for_model('mine')).__name__",
    ),
    "datasets": ("import datasets", "datasets.disable_caching()", "datasets.is_caching_enabled()"),
    "Faker": (
        "import faker; from faker.providers import BaseProvider",
        "BaseProvider.language_locale_codes['xx'] = ('XX',)",
        "'xx' in faker.providers.BaseProvider.language_locale_codes",
    ),
    "pandas": (
        "import pandas as pd; from tqdm import tqdm",
        "tqdm.pandas(disable=True); pd.set_option('display.precision', 1)\n@pd.api.extensions.register_series_accessor('geo')\nclass Geo:\n    def __init__(self, s): self.n = len(s)",
        "repr(pd.Series([1.234]).progress_apply(abs)), pd.Series([1]).geo.n",
    ),
    "polars": (
        "import polars as pl",
        "pl.Config.set_float_precision(1)\n@pl.api.register_series_namespace('mine')\nclass Mine:\n    def __init__(self, s): self.n = len(s)",
        "pl.Series([1.234]).mine.n, str(pl.Series([1.234]))",
    ),
    "pyarrow": (
        "import pyarrow as pa, pyarrow.parquet as pq\nclass Unit(pa.ExtensionType):\n    def __init__(self): super().__init__(pa.int8(), 'unit')\n    def __arrow_ext_serialize__(self): return b''\n    @classmethod\n    def __arrow_ext_deserialize__(cls, *a): return cls()\npq.write_table(pa.table({'a': pa.ExtensionArray.from_storage(Unit(), pa.array([1], pa.int8()))}), 'a.parquet')",
        "pa.register_extension_type(Unit())",
        "type(pq.read_table('a.parquet')['a'].type).__name__",
    ),
    "scikit-learn": (
        "import sklearn; from sklearn.preprocessing import Binarizer",
        "sklearn.set_config(transform_output='pandas')",
        "type(Binarizer().fit_transform([[1.0]])).__name__",
    ),
    "xarray": (
        "import xarray as xr",
        "xr.set_options(arithmetic_join='outer')",
        "(xr.DataArray([1], {'x': [0]}) + xr.DataArray([1], {'x': [1]})).size",
    ),
    "dask": (
        "import dask, dask.array as da",
        "dask.config.set({'array.chunk-size': '1KiB'})",
        "da.ones(1000).npartitions, float(da.ones(1000).sum().compute())",
    ),
    "zarr": ("import zarr", "zarr.config.set({'array.order': 'F'})", "zarr.zeros((2, 2))[:].flags.f_contiguous"),
    "h5py": (
        "import h5py, io",
        "h5py.get_config().track_order = True",
        "(f := h5py.File(io.BytesIO(), 'w'), f.create_group('b'), f.create_group('a'), list(f))[-1]",
    ),
    "pyproj": ("import pyproj", "pyproj.network.set_network_enabled(True)", "pyproj.network.is_network_enabled()"),
    "rasterio": (
        "import rasterio, rasterio.env",
        "rasterio.env.set_gdal_config('GDAL_CACHEMAX', 77_000_000)",
        "rasterio.env.get_gdal_config('GDAL_CACHEMAX')",
    ),
    "pint": (
        "import pint",
        "units = pint.UnitRegistry(); units.define('dog_year = 52 * day'); pint.set_application_registry(units)",
        "pint.Quantity(1, 'dog_year').to('day').magnitude",
    ),
    "RDKit": (
        "from rdkit import Chem",
        "Chem.SetUseLegacyStereoPerception(not Chem.GetUseLegacyStereoPerception())",
        "Chem.GetUseLegacyStereoPerception()",
    ),
    "Biopython": (
        "from Bio.Data import CodonTable; from Bio.Seq import Seq",
        "CodonTable.register_ncbi_table('Mine', None, 99, {**CodonTable.standard_dna_table.forward_table, 'AAA': 'W'}, ['ATG'], ['TAA'])",
        "str(Seq('AAA').translate(table=99))",
    ),
    "matplotlib": (
        "import matplotlib, matplotlib.pyplot as plt",
        "plt.style.use('dark_background'); plt.rcParams['figure.dpi'] = 20; plt.plot([1]); plt.close()\nmatplotlib.colormaps.register(matplotlib.colors.ListedColormap(['red'], 'mine'))",
        "(f := plt.figure(), f.canvas.draw(), plt.close(f), f.dpi, f.get_facecolor(), plt.get_cmap('mine').N)[3:]",
    ),
    "sympy": (
        "import sympy",
        "sympy.init_printing(order='rev-lex', pretty_print=False); sympy.core.parameters.global_parameters.evaluate = False",
        "str(sympy.Integer(1) + sympy.Symbol('x') + 1)",
    ),
}
SAMPLE = """
def sample(i):
    try: return repr(({}))
    except Exception as error: return type(error).__name__
"""


def outcome(name: str, *, is_late: bool) -> tuple[str, str]:
    prelude, setup, expression = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        fresh = Kernel(folder, extension=False)
        try:
            fresh.run(IMPORTS, prelude, SAMPLE.format(expression))
            before = fresh.value("sample(0)")
        finally:
            fresh.stop()
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(folder, extension=not is_late)
        try:
            kernel.run(IMPORTS, HELPERS, prelude, setup, SAMPLE.format(expression), "%load_ext nbsafe")
            # The second epoch comes after the kernel has used the library too, and on the same workers.
            result = kernel.execute("first = load(sample); alone = load(sample, 0); second = load(sample)")
            if result.error:
                return "fails", result.error[-300:]
            first, alone, second = kernel.value("(first, alone, second)")
            retired = kernel.value("[r.reason for r in sys.modules['nbsafe.workers.pool'].pool.retired][:1]")
        finally:
            kernel.stop()
    notes = " ".join([*retired, *result.text.split()])[:400]
    if alone[0] == before:
        return "no effect", before
    if first == alone == second:
        return "same, with a finding" if "nbsafe" in result.text else "same", notes
    is_raised = first[0].endswith("Error") and second[0].endswith("Error")
    verdict = "told" if "nbsafe" in result.text else "raises" if is_raised else "SILENTLY DIFFERENT"
    return verdict, f"{first[0]} and {second[0]}, not {alone[0]} {notes}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=list(CASES))
    parser.add_argument("--late", action="store_true")
    arguments = parser.parse_args()
    counts: collections.Counter[str] = collections.Counter()
    for name in arguments.libraries:
        verdict, details = outcome(name, is_late=arguments.late)
        counts[verdict] += 1
        print(f"{name:14} {verdict:22} {details}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
