"""Handles are opened again in each worker, or refused with their file untouched."""

import sys

import pytest

pytestmark = pytest.mark.core
POSIX = pytest.mark.skipif(
    sys.platform == "win32", reason="Windows lets no open file be deleted, and has no such pipes"
)

ROWS = "ROWS = b''.join(b'%04d\\n' % i for i in range(5000))\nwith open('rows', 'wb') as file: file.write(ROWS)\n"
SEEK = "def sample(i): handle.seek(5 * 1000 * i); return handle.readline()"
NETCDF = """
    import netCDF4
    for part in range(2):
        with netCDF4.Dataset(f"{part}.nc", "w", format="NETCDF4_CLASSIC") as file:
            file.createDimension("t", None)
            height = file.createVariable("height", "i2", ("t",), fill_value=-1)
            height.scale_factor = 0.5
            height[:] = np.ma.masked_equal(np.arange(4) + 4 * part, 1)
    with netCDF4.Dataset("groups.nc", "w") as file:
        file.createGroup("inner").createDimension("t", 4)
        file["inner"].createVariable("depth", "f4", ("t",))[:] = range(4)
"""
LMDB = """
    import lmdb
    environment = lmdb.open("store", max_dbs=2, map_size=1 << 22)
    labels = environment.open_db(b"labels")
    with environment.begin(write=True) as writing:
        for i in range(4): writing.put(b"%d" % i, b"image"), writing.put(b"%d" % i, b"label", db=labels)
"""
HDF5 = """
    import h5py
    with h5py.File("data.h5", "w") as file: file["group/x"] = np.arange(4) * 3
"""
SQLITE = """
    import sqlite3
    connection = sqlite3.connect("rows.db")
    connection.execute("create table rows as select 0 as id union select 1 union select 2 union select 3")
    connection.commit()
"""
RASTER = """
    import rasterio, warnings
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    with rasterio.open("map.tif", "w", driver="GTiff", width=4, height=1, count=1, dtype="uint8") as file:
        file.write(np.arange(4, dtype="uint8").reshape(1, 1, 4))
"""
FRAMES = """
    from PIL import Image
    first, *others = (Image.new("L", (2, 2), 50 * i) for i in range(4))
    first.save("frames.{}", save_all=True, append_images=others)
"""
FRAME = "def sample(i): handle.seek(i); return handle.convert('L').getpixel((0, 0))"


def compressed(name):
    write = f"import {name}\nwith {name}.open('packed', 'wb') as file: file.write(ROWS)\n"
    return None, ROWS + write, f"handle = {name}.open('packed', 'rt')\n{SEEK}"


# The library, a cell that writes the file, and a cell that opens it and defines `sample(i)`.
REOPENED = {
    "binary file": (None, ROWS, f"handle = open('rows', 'rb')\n{SEEK}"),
    "unbuffered file": (None, ROWS, f"handle = open('rows', 'rb', buffering=0)\n{SEEK}"),
    "text file": (
        None,
        "with open('text', 'wb') as file: file.write('é\\r\\n'.encode('latin-1') * 4)",
        "handle = open('text', encoding='latin-1', newline='')\ndef sample(i): handle.seek(3 * i); return handle.readline()",
    ),
    "gzip": compressed("gzip"),
    "bz2": compressed("bz2"),
    "lzma": compressed("lzma"),
    "zip": (
        None,
        "import zipfile\nwith zipfile.ZipFile('a.zip', 'w') as file: [file.writestr(str(i), str(i) * 9) for i in range(4)]",
        "handle = zipfile.ZipFile('a.zip')\ndef sample(i): return handle.read(str(i))",
    ),
    "tar": (
        None,
        ROWS
        + "import tarfile\nwith tarfile.open('a.tgz', 'w:gz') as file: [file.add('rows', str(i)) for i in range(4)]",
        "handle = tarfile.open('a.tgz')\ndef sample(i): return handle.extractfile(str(i)).read(5 + i)",
    ),
    "npz": (
        None,
        "np.savez('a.npz', x=np.arange(4))",
        "handle = np.load('a.npz')\ndef sample(i): return handle['x'][i], handle.f.x[i]",
    ),
    "mmap": (
        None,
        ROWS,
        "import mmap\nwith open('rows', 'rb') as file: handle = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)\n"
        + SEEK,
    ),
    "memmap view": (
        None,
        "np.save('a.npy', np.arange(99))",
        "handle = np.load('a.npy', mmap_mode='r')[90:10:-7]\ndef sample(i): return handle[i], type(handle), handle.filename is None",
    ),
    "TIFF stack": ("PIL", FRAMES.format("tif"), f"handle = Image.open('frames.tif')\n{FRAME}"),
    "GIF": ("PIL", FRAMES.format("gif"), f"handle = Image.open('frames.gif')\n{FRAME}"),
    "thread lock": (None, "import threading", "handle = threading.Lock()\ndef sample(i):\n    with handle: return i"),
    "sqlite3": (
        None,
        SQLITE,
        "connection.row_factory = sqlite3.Row\nhandle = connection.cursor()\n"
        "def sample(i): return handle.execute('select id from rows where id = ?', (i,)).fetchone()['id']",
    ),
    "sqlite3 in memory": (
        None,
        SQLITE.replace("rows.db", ":memory:"),
        "def sample(i): return connection.execute('select sum(id) + ? from rows', (i,)).fetchone()",
    ),
    "netCDF4 variable": (
        "netCDF4",
        NETCDF,
        "handle = netCDF4.Dataset('0.nc')['height']\ndef sample(i): return handle[i].tolist()",
    ),
    "netCDF4 unscaled": (
        "netCDF4",
        NETCDF,
        "handle = netCDF4.Dataset('0.nc')\nhandle.set_auto_maskandscale(False)\ndef sample(i): return handle['height'][i]",
    ),
    "netCDF4 group": (
        "netCDF4",
        NETCDF,
        "handle = netCDF4.Dataset('groups.nc')['inner']\ndef sample(i): return float(handle['depth'][i])",
    ),
    "netCDF4 many files": (
        "netCDF4",
        NETCDF,
        "handle = netCDF4.MFDataset(['0.nc', '1.nc'])\nheight = handle.variables['height']\ndef sample(i): return height[2 * i].tolist()",
    ),
    "lmdb": (
        "lmdb",
        LMDB,
        "images, names = environment.begin(), environment.begin(db=labels, buffers=True)\n"
        "def sample(i):\n    with environment.begin() as new:\n"
        "        return images.get(b'%d' % i), names.get(b'%d' % i).tobytes(), new.get(b'%d' % i, db=labels)",
    ),
    "h5py": (
        "h5py",
        HDF5,
        "file = h5py.File('data.h5')\ngroup, x = file['group'], file['group/x']\n"
        "def sample(i): return file['group/x'][i], group['x'][i], x[i]",
    ),
    "rasterio": ("rasterio", RASTER, "handle = rasterio.open('map.tif')\ndef sample(i): return handle.read(1)[0, i]"),
}


@pytest.mark.parametrize("name", REOPENED)
def test_a_handle_is_reopened_though_the_notebook_has_left_its_folder(nb, name):
    library, writing, opening = REOPENED[name]
    if library:
        pytest.importorskip(library)
    shown = nb.run(writing, opening, "os.mkdir('elsewhere'); os.chdir('elsewhere')", "agree(sample); agree(sample)")
    assert "open-handle" in shown


def test_a_file_keeps_its_position_and_two_references_stay_one(nb):
    nb.run(ROWS, """
        handle = open("rows")
        handle.readline()
        holder = {"same": [handle]}
        assert load(Each(lambda i: (holder["same"][0] is handle, handle.readline()), 2)) == [(True, "0001\\n")] * 2
        assert handle.readline() == "0001\\n"
    """)  # fmt: skip


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_forked_workers_do_not_read_each_others_records(fork, mode):
    fork.run(ROWS, f"handle = open('rows', {mode!r}, buffering=0)", """
        def sample(i):
            handle.seek(5 * i)
            time.sleep(0.001)
            return int(handle.read(5))
        assert load(Each(sample, 300), 3) == list(range(300))
    """)  # fmt: skip


REFUSED = {
    "file for writing": (None, ROWS, "handle = open('rows', 'a')"),
    "file for updating": (None, ROWS, "handle = open('rows', 'r+b')"),
    "text file in a loop": (None, ROWS, "handle = open('rows'); next(handle)"),
    "gzip for writing": (None, "import gzip", "handle = gzip.open('new.gz', 'wb')"),
    "zip for writing": (None, "import zipfile", "handle = zipfile.ZipFile('new.zip', 'w')"),
    "zip member with a namesake": (
        None,
        "import zipfile\nwith zipfile.ZipFile('a.zip', 'w') as z: z.writestr('a', '1'); z.writestr('a', '2')",
        "z = zipfile.ZipFile('a.zip'); handle = z.open(z.infolist()[0])",
    ),
    "writable memmap": (None, ROWS, "handle = np.memmap('rows')"),
    "socket": (None, "import socket", "handle, other = socket.socketpair()"),
    "pending sqlite3": (None, SQLITE, "handle = connection; handle.execute('insert into rows values (9)')"),
    "writable h5py": ("h5py", HDF5, "handle = h5py.File('data.h5', 'a')['group']"),
    "h5py attributes": ("h5py", HDF5, "handle = h5py.File('data.h5').attrs"),
    "writable netCDF4": ("netCDF4", NETCDF, "handle = netCDF4.Dataset('0.nc', 'a')"),
    "lmdb write transaction": ("lmdb", LMDB, "handle = environment.begin(write=True)"),
    "writable raster": ("rasterio", RASTER, "handle = rasterio.open('map.tif', 'r+')"),
    "pipe": (None, "", "handle = open(os.pipe()[0], 'rb')"),
    "deleted file": (None, ROWS, "handle = open('rows'); os.remove('rows')"),
    "replaced file": (None, ROWS, "handle = open('rows'); open('new', 'w').close(); os.replace('new', 'rows')"),
    "replaced h5py": (
        "h5py",
        HDF5,
        "handle = h5py.File('data.h5'); open('new', 'w').close(); os.replace('new', 'data.h5')",
    ),
}


def contents(folder):
    found = {}
    for path in (path for path in folder.rglob("*") if path.is_file()):
        try:
            found[path] = path.read_bytes()
        except PermissionError:  # locked, on Windows
            found[path] = path.stat().st_size
    return found


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[POSIX] * name.startswith(("pipe", "deleted", "replaced"))) for name in REFUSED]
)
def test_a_refused_handle_is_named_and_its_file_is_kept(spawn, snapshot, name):
    library, writing, opening = REFUSED[name]
    if library:
        pytest.importorskip(library)
    spawn.run(writing or "pass", opening, "dataset = Each(abs)\ndataset.source = handle")
    before = contents(spawn.folder)
    assert spawn.fails("load(dataset)") == snapshot
    assert contents(spawn.folder) == before


def test_a_closed_handle_is_no_obstacle(nb):
    shown = nb.run(ROWS, "dataset = Each(abs)\ndataset.written = file", "assert load(dataset) == [0, 1, 2, 3]")
    assert shown == ""


def test_getstate_that_drops_a_handle_is_respected(spawn):
    shown = spawn.run("""
        class Careful(Each):
            def __getstate__(self): return {**vars(self), "log": None}
        dataset = Careful(abs)
        dataset.log = open("log", "a")
        assert load(dataset) == [0, 1, 2, 3]
    """)
    assert shown == ""


def test_a_registered_reopener(spawn):
    spawn.run("""
        class Client:
            def __init__(self, name): self.name, self.pid, self.replies = name, os.getpid(), (i for i in range(9))
        client = Client("archive")
        nbsafe.register_reopener(Client, lambda client: (Client, (client.name,)))
    """)
    assert spawn.value("load(lambda i: (client.name, client.pid == os.getpid()))") == [("archive", True)] * 4
    spawn.run("nbsafe.register_reopener(Client, lambda client: client.name)")
    assert "must return (function, args)" in spawn.fails("load(lambda i: client.name)")
    assert "needs a class" in spawn.fails("nbsafe.register_reopener(client, print)")


def test_no_handle_library_is_imported_unasked(new_kernel):
    kernel = new_kernel().prepare()
    kernel.run(
        ROWS, "handle = open('rows')", "imported = load(lambda i: handle and set(sys.modules))[0] | set(sys.modules)"
    )
    assert kernel.value("sorted(imported & {'h5py', 'lmdb', 'netCDF4', 'rasterio', 'pandas'})") == []


def test_a_frame_that_was_drawn_on_and_the_default_font(spawn):
    pytest.importorskip("PIL")
    spawn.run(FRAMES.format("tif"), """
        from PIL import ImageFont
        stack, font = Image.open("frames.tif"), ImageFont.load_default(20)
        stack.seek(2); stack.putpixel((0, 0), 7)
        stack.info["label"] = 3
        first.save("one.gif")
        single = Image.open("one.gif"); single.putpalette([9] * 768)
        agree(lambda i: (stack.info["label"], single.convert("RGB").getpixel((0, 0))))
        agree(lambda i: (stack.tell(), stack.getpixel((0, 0)), stack.getpixel((1, 1)), font.getbbox("a" * i)))
    """)  # fmt: skip
