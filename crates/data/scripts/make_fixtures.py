"""Writes tests/fixtures: tiny files as Pillow and NumPy save them, and what Pillow reads back."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
HEIGHT, WIDTH = 10, 18


def encode(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned(orientation: int) -> Image.Exif:
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def image_files() -> dict[str, bytes]:
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    planes = [x * 14, y * 25, 250 - x * 6 - y * 9, 255 - x * 15]
    rgba = Image.fromarray(np.dstack(planes).astype(np.uint8))
    rgb, grey = rgba.convert("RGB"), rgba.convert("L")
    cmyk = Image.frombytes("CMYK", rgba.size, rgba.tobytes())
    palette = rgb.quantize(16)
    deep = Image.fromarray((x * 3000 + y * 1500).astype(np.uint16))

    # The Adobe marker's last byte says how to read four channels.
    ycck = bytearray(encode(cmyk, "JPEG"))
    ycck[ycck.index(b"Adobe") + 11] = 2
    plain = encode(rgb, "JPEG")
    tables = plain.index(b"\xff\xdb")
    frames = {"save_all": True, "append_images": [ImageOps.invert(rgb)]}
    files = {
        "rgb.jpg": plain,
        "trailer.jpg": plain + b"a video follows",
        "stray-bytes.jpg": plain[:tables] + b"\0\0\0" + plain[tables:],
        "full-chroma.jpg": encode(rgb, "JPEG", subsampling=0),
        "untransformed.jpg": encode(rgb, "JPEG", keep_rgb=True),
        "progressive.jpg": encode(rgb, "JPEG", progressive=True),
        "two-frames.jpg": encode(rgb, "MPO", **frames),
        "grey.jpg": encode(grey, "JPEG"),
        "cmyk.jpg": encode(cmyk, "JPEG"),
        "ycck.jpg": bytes(ycck),
        "really-png.jpg": encode(rgb, "PNG"),
        "rgba.png": encode(rgba, "PNG"),
        "grey-alpha.png": encode(rgba.convert("LA"), "PNG"),
        "palette.png": encode(palette, "PNG", transparency=3),
        "one-bit.png": encode(grey.convert("1"), "PNG"),
        "sixteen-bit.png": encode(deep, "PNG"),
        "turned.png": encode(grey, "PNG", exif=turned(6)),
        "rgb.bmp": encode(rgb, "BMP"),
        "palette.bmp": encode(palette, "BMP"),
        "animated.gif": encode(rgb, "GIF", **frames),
        "transparent.gif": encode(palette, "GIF", transparency=3),
        "lossy.webp": encode(rgb, "WEBP"),
        "rgba.webp": encode(rgba, "WEBP", lossless=True),
        "turned.webp": encode(rgb, "WEBP", lossless=True, exif=turned(8)),
        "animated.webp": encode(rgb, "WEBP", lossless=True, **frames),
        "lzw.tif": encode(rgb, "TIFF", compression="tiff_lzw"),
        "rgba.tif": encode(rgba, "TIFF"),
        "cmyk.tif": encode(cmyk, "TIFF"),
        "one-bit.tif": encode(grey.convert("1"), "TIFF", compression="group4"),
        "sixteen-bit.tif": encode(deep, "TIFF"),
        "turned.tif": encode(rgb, "TIFF", exif=turned(3)),
        "palette.tif": encode(palette, "TIFF", compression="packbits"),
        "grey-alpha.tif": encode(rgba.convert("LA"), "TIFF", compression="tiff_adobe_deflate"),
        "ycbcr.tif": encode(rgb.convert("YCbCr"), "TIFF"),
        "jpeg.tif": encode(rgb.convert("YCbCr"), "TIFF", compression="jpeg"),
        "zstd.tif": encode(grey, "TIFF", compression="zstd"),
        "big.tif": encode(grey, "TIFF", big_tiff=True),
        "rgb.ppm": encode(rgb, "PPM"),
    }
    for orientation in range(2, 9):
        exif = turned(orientation)
        files[f"turned-{orientation}.jpg"] = encode(rgb, "JPEG", exif=exif, optimize=True)
        files[f"turned-{orientation}.tif"] = encode(grey, "TIFF", exif=turned(orientation))
    return files


def as_seen(file: bytes) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":  # Pillow would clip these, where viewers scale.
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def write_arrays(folder: Path) -> None:
    """In every archive, pixel [n, y, x, c] is its index in a C-ordered (2, 4, 5, channels)."""
    colour = np.arange(2 * 4 * 5 * 3).reshape(2, 4, 5, 3)
    first = np.ascontiguousarray(colour.transpose(0, 3, 1, 2))
    grey = np.arange(2 * 4 * 5).reshape(2, 4, 5)
    labels = np.array([2, 0])
    cases: dict[str, tuple[Any, Any]] = {
        "bytes-last": (colour.astype("u1"), labels.astype("u1")[:, None]),
        "bytes-first": (first.astype("u1"), labels.astype(">i2")),
        "bytes-fortran": (np.asfortranarray(colour, "u1"), labels.astype("u8")),
        "bytes-grey": (grey.astype("u1"), labels.astype("f4")),
        "bytes-grey-first": (grey[:, None].astype("u1"), labels.astype("i1")),
        "bytes-as-int64": (colour.astype("i8"), labels.astype("u4")),
        "floats-half": (colour.astype("f2"), labels.astype("f2")),
        "floats-first": (first.astype("f4"), labels.astype("i8")),
        "floats-grey-fortran": (np.asfortranarray(grey, "f4"), labels.astype("u2")),
        "floats-big-fortran": (np.asfortranarray(first, ">f8"), labels.astype(">f8")),
    }
    for k, (name, (x, y)) in enumerate(cases.items()):
        save = np.savez_compressed if k % 2 else np.savez
        save(folder / f"{name}.npz", x_train=x, y_train=y, x_test=x[:1], y_test=y[:1] + 1)


def main() -> None:
    for name in ("images", "seen", "arrays"):
        (FIXTURES / name).mkdir(parents=True, exist_ok=True)
    for name, file in image_files().items():
        (FIXTURES / "images" / name).write_bytes(file)
        (FIXTURES / "seen" / f"{name}.png").write_bytes(encode(as_seen(file), "PNG"))
    write_arrays(FIXTURES / "arrays")


if __name__ == "__main__":
    main()
