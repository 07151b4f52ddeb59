"""JPEG on the GPU, where NVIDIA's nvImageCodec and the nvJPEG that comes with it are installed.

Only the GPU's JPEG engines decode. They are within one grey level of Pillow, where nvJPEG's CUDA decoder is within
three, and no faster than Pillow on a server's cores.
"""

import ctypes
import io
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from freeride.tasks.files import batches, images

# The codec's kernels cover a whole image, and with more pixels they outlast what the gate should wait for.
MOST_PIXELS = 2**25
LEAST_SIDE = 64
_THREADS = 8
_KEPT_BYTES = 2**30
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_PROFILE_PART_BYTES = 65519
_INTERLEAVED_RGB, _SAMPLING_420 = 5, 2


class Jpeg(NamedTuple):
    path: Path
    data: bytes
    size: tuple[int, int]  # upright
    orientation: int
    icc_profile: bytes | None


def read_if_plain(path: Path) -> Jpeg | None:
    """Returns None unless the file is a whole, baseline, colour JPEG. nvJPEG does not notice a truncated one."""
    from PIL import JpegImagePlugin

    if not path.is_file() or path.stat().st_size > MOST_PIXELS * 3:
        return None
    try:
        data = path.read_bytes()
        header = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        orientation = images.orientation(header)
    except Exception:
        return None  # Pillow names what is wrong with it, if anything is
    is_ycbcr = header.mode == "RGB" and header.info.get("adobe_transform", 1) == 1 and header.layer[0][0] != ord("R")
    is_baseline = not header.info.get("progressive") and JpegImagePlugin.get_sampling(header) >= 0
    is_whole = data.rfind(_END_OF_IMAGE) > data.rfind(_START_OF_SCAN)
    fits = min(header.size) >= LEAST_SIDE and header.width * header.height <= MOST_PIXELS
    if not (is_ycbcr and is_baseline and is_whole and fits and orientation in range(1, 9)):
        return None
    size = header.size[::-1] if orientation > 4 else header.size
    return Jpeg(path, data, size, orientation, header.info.get("icc_profile"))


def upright(pixels: Any, orientation: int) -> Any:
    """Returns a view of an array of (rows, columns, channels), turned as EXIF says."""
    if orientation > 4:
        pixels = pixels.transpose(1, 0, 2)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels


def with_profile(jpeg: bytes, profile: bytes | None) -> bytes:
    """Puts an ICC profile behind the JFIF header, since nvJPEG writes none."""
    if not profile:
        return jpeg
    parts = [profile[start : start + _PROFILE_PART_BYTES] for start in range(0, len(profile), _PROFILE_PART_BYTES)]
    bodies = (b"ICC_PROFILE\0" + bytes([number, len(parts)]) + part for number, part in enumerate(parts, 1))
    header_end = 4 + int.from_bytes(jpeg[4:6])
    segments = b"".join(b"\xff\xe2" + (len(body) + 2).to_bytes(2) + body for body in bodies)
    return jpeg[:header_end] + segments + jpeg[header_end:]


class _Planes(ctypes.Structure):
    _fields_ = (("starts", c_void_p * 4), ("pitches", c_size_t * 4))


class _Encoder:
    """Calls nvJPEG directly, on the default stream.

    nvImageCodec would allocate and free GPU memory and pinned memory for each image. The gate cannot hold such calls,
    and they stall the trainer now and then.
    """

    def __init__(self, cuda_major: int, quality: int) -> None:
        import nvidia

        name = f"libnvjpeg.so.{cuda_major}"
        from_wheels = (path for folder in nvidia.__path__ for path in Path(folder).glob(f"*/lib/{name}"))
        self._library = ctypes.CDLL(str(next(from_wheels, name)))
        self._handle, self._state, self._settings = c_void_p(), c_void_p(), c_void_p()
        self._call("CreateSimple", byref(self._handle))
        self._call("EncoderStateCreate", self._handle, byref(self._state), None)
        self._call("EncoderParamsCreate", self._handle, byref(self._settings), None)
        self._call("EncoderParamsSetQuality", self._settings, quality, None)
        self._call("EncoderParamsSetSamplingFactors", self._settings, _SAMPLING_420, None)  # as Pillow's

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvjpeg{name}")(*arguments):
            raise RuntimeError(f"nvjpeg{name} failed with status {status}")

    def encode(self, pixels: Any) -> bytes:
        import cupy

        height, width, _ = pixels.shape
        planes, size = _Planes(), c_size_t()
        planes.starts[0], planes.pitches[0] = pixels.data.ptr, pixels.strides[0]
        encoder = self._handle, self._state
        self._call("EncodeImage", *encoder, self._settings, byref(planes), _INTERLEAVED_RGB, width, height, None)
        cupy.cuda.Stream.null.synchronize()
        self._call("EncodeRetrieveBitstream", *encoder, None, byref(size), None)
        jpeg = ctypes.create_string_buffer(size.value)
        self._call("EncodeRetrieveBitstream", *encoder, jpeg, byref(size), None)
        cupy.cuda.Stream.null.synchronize()
        return ctypes.string_at(jpeg, size.value)


class Codec:
    def __init__(self, library: Any, encoder: _Encoder) -> None:
        engines = library.Backend(library.BackendKind.HW_GPU_ONLY)
        threads = max(1, batches.thread_count() - 1)
        self._decoder = library.Decoder(-1, min(_THREADS, threads), [engines], ":fancy_upsampling=1")
        self._decoding = library.DecodeParams(apply_exif_orientation=False)
        self.encode = encoder.encode
        self.decodes = False

    @classmethod
    def find(cls, quality: int) -> "Codec | None":
        import cupy

        try:
            from nvidia import nvimgcodec

            # Otherwise its buffers are unmapped and mapped again at each batch, and the gate cannot hold that.
            runtime = cupy.cuda.runtime
            pool = runtime.deviceGetDefaultMemPool(runtime.getDevice())
            runtime.memPoolSetAttribute(pool, runtime.cudaMemPoolAttrReleaseThreshold, _KEPT_BYTES)
            codec = cls(nvimgcodec, _Encoder(runtime.runtimeGetVersion() // 1000, quality))
            trial = codec.encode(cupy.zeros((LEAST_SIDE, LEAST_SIDE, 3), "uint8"))
            codec.decodes = codec.decode([trial])[0] is not None
        except (ImportError, OSError, RuntimeError):
            return None
        return codec

    def decode(self, files: list[bytes]) -> list[Any]:
        """Returns a CuPy array of (rows, columns, 3) for each file, or None for one that fails."""
        import cupy

        decoded = self._decoder.decode(files, params=self._decoding) if files else []
        return [None if image is None else cupy.asarray(image) for image in decoded]
