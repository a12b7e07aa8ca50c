"""Readers, engines and lossy pickles of real libraries, which the `readers` extra installs."""

import pytest

pytestmark = pytest.mark.ecosystem
ARROW = "import pyarrow as pa, pyarrow.parquet as pq\ntable = pa.table({'x': list('abcd')})\n"
DUCKDB = "import duckdb\nwith duckdb.connect('a.db') as db: db.execute('create table t as select * from range(4)')\n"
SAM = "import pysam\nHEADER = {'SQ': [{'SN': 'c', 'LN': 99}]}\n"
# Each cell defines `sample`, whose result shows an option that the object was given.
CROSSING = {
    "ParquetFile": ARROW + """
pq.write_table(table, 'a.parquet', row_group_size=1)
file = pq.ParquetFile('a.parquet', read_dictionary=['x'])
def sample(i): return str(file.read_row_group(i))""",
    "Arrow IPC": ARROW + """
with pa.ipc.new_file('a.arrow', table.schema) as writer: writer.write_table(table, 1)
file = pa.ipc.open_file(pa.memory_map('a.arrow'))
def sample(i): return file.get_batch(i).to_pylist()""",
    "duckdb": DUCKDB + """
db = duckdb.connect('a.db', read_only=True, config={'default_order': 'desc'})
def sample(i): return db.execute('select * from t order by 1').fetchall()[i]""",
    "onnxruntime": """
import onnx.parser, onnxruntime as ort
onnx.save(onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 15]> g (float[1] x) => (float[1] y) {y = Neg(x)}'), 'a.onnx')
options = ort.SessionOptions(); options.intra_op_num_threads = 1
session = ort.InferenceSession('a.onnx', options, providers=['CPUExecutionProvider'])
def sample(i): return session.run(None, {'x': np.float32([i])}), session.get_session_options().intra_op_num_threads""",
    "safetensors": """
import safetensors.numpy
safetensors.numpy.save_file({'x': np.arange(4)}, 'a.st')
file = safetensors.safe_open('a.st', framework='pt')
def sample(i): return file.get_tensor('x')[i]""",
    "soundfile": """
import soundfile
soundfile.write('a.raw', np.arange(8) / 9, 8000, 'PCM_16')
file = soundfile.SoundFile('a.raw', samplerate=8000, channels=2, subtype='PCM_16')
def sample(i): file.seek(i); return file.read(1)""",
    "pysam alignments": SAM + """
with pysam.AlignmentFile('a.bam', 'wb', header=HEADER) as out:
    for i in range(4): out.write(pysam.AlignedSegment.fromstring(f'r{i}\\t0\\tc\\t{10 * i + 1}\\t9\\t2M\\t*\\t0\\t0\\tAC\\t*', out.header))
pysam.index('a.bam', 'other.bai')
file = pysam.AlignmentFile('a.bam', index_filename='other.bai')
def sample(i): return [read.query_name for read in file.fetch('c', 10 * i, 10 * i + 2)]""",
    "pysam sequences": SAM + """
with open('a.fa', 'w') as out: out.write('>c\\nACGT\\n')
file = pysam.FastaFile('a.fa')
def sample(i): return file.fetch('c', i, i + 1)""",
    "pysam variants": SAM + """
with open('a.vcf', 'w') as out: out.write('##fileformat=VCFv4.2\\n##contig=<ID=c>\\n' + '#CHROM POS ID REF ALT QUAL FILTER INFO\\nc 2 . A C . . .\\n'.replace(' ', '\\t'))
pysam.tabix_index('a.vcf', preset='vcf')
file, rows = pysam.VariantFile('a.vcf.gz'), pysam.TabixFile('a.vcf.gz')
def sample(i): return [record.pos for record in file.fetch('c', i, i + 1)], list(rows.fetch('c', i, i + 1))""",
    "OpenCV": """
import cv2
writer = cv2.VideoWriter('a.avi', cv2.VideoWriter_fourcc(*'MJPG'), 5, (16, 16))
for i in range(4): writer.write(np.random.default_rng(i).integers(0, 99, (16, 16, 3), 'uint8'))
writer.release()
video, clahe = cv2.VideoCapture('a.avi'), cv2.createCLAHE(3.0, (2, 2))
def sample(i): video.set(cv2.CAP_PROP_POS_FRAMES, i); return clahe.apply(video.read()[1][..., 0]).sum()""",
    "RDKit properties": """
from rdkit import Chem
molecule = Chem.MolFromSmiles('CCO'); molecule.SetDoubleProp('energy', 0.1); molecule.GetAtomWithIdx(0).SetProp('kind', 'end')
def sample(i): return molecule.GetDoubleProp('energy'), molecule.GetAtomWithIdx(0).GetProp('kind')""",
    "an attribute of a frame": """
import pandas as pd
frame = pd.DataFrame({'x': range(4)}); frame.unit = 'cm'
def sample(i): return frame.x[i], frame.unit""",
    "a C structure": """
import ctypes
class Point(ctypes.Structure): _fields_ = [('x', ctypes.c_int), ('rest', ctypes.c_float * 2)]
points = (Point * 4)(*(Point(i) for i in range(4)))
def sample(i): return points[i].x, ctypes.sizeof(Point)""",
}  # fmt: skip


@pytest.mark.parametrize("name", CROSSING)
def test_it_crosses_with_its_options_though_the_notebook_has_left_its_folder(spawn, name):
    spawn.run(CROSSING[name], "os.mkdir('elsewhere'); os.chdir('elsewhere')", "agree(sample); agree(sample)")


@pytest.mark.parametrize(
    ("opening", "words"),
    [
        ("duckdb.connect('a.db')", "read_only=True"),
        ("duckdb.connect(); db.execute('create table u (i int)')", "per_worker"),
    ],
)
def test_a_duckdb_connection_that_cannot_be_opened_again(spawn, opening, words):
    spawn.run(DUCKDB + f"db = {opening}")
    assert words in spawn.fails("load(lambda i: db.sql('select 1').fetchall())")


def test_logurus_records_reach_the_kernels_sinks(spawn):
    spawn.run("""
        from loguru import logger
        records = []
        sink = logger.add(lambda message: records.append((message.record["message"], message.record["extra"])))
        bound = logger.bind(split="train")
        load(lambda i: bound.info("sample {}", i))
        logger.remove(sink)
    """)
    assert sorted(spawn.value("records")) == [(f"sample {i}", {"split": "train"}) for i in range(4)]


@pytest.mark.parametrize(
    "cell",
    [
        "import faker\nfake = faker.Faker(); fake.seed_instance(0)\ndef sample(i): return fake.uuid4()",
        "import albumentations as A\nsteps = A.Compose([A.GaussNoise(p=1)], seed=0)\ndef sample(i): return steps(image=np.full((4, 4, 3), 99, 'uint8'))['image'].tobytes()",
    ],
    ids=["Faker", "albumentations"],
)  # fmt: skip
def test_a_librarys_generator_repeats_only_in_each_workers_first_sample(nb, cell):
    nb.run("os.environ['NO_ALBUMENTATIONS_UPDATE'] = '1'", cell)
    assert nb.run("epochs = load(sample), load(sample)") == ""
    assert nb.value("len({epochs[0][0], *epochs[0][2:], *epochs[1][2:]})") == 5
