"""Images, written by tifffile, imagecodecs and Pillow."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image, ImageOps, ImageSequence

import dimpipe
from dimpipe import DimpipeError


def random(shape, dtype="u2"):
    top = 100 if np.dtype(dtype).itemsize == 1 else 4096
    low = 0 if np.dtype(dtype).kind == "u" else -top
    return np.random.default_rng(0).integers(low, top, shape).astype(dtype)


def pixels(path):
    data = dimpipe.read(path)
    return data.grid.unflatten(data.allowing_missing().to_numpy())


def nodata(code):
    return {"extratags": [(42113, "s", 0, code, True)]}


def write_packed(path, values, bits, photometric):
    """Write a TIFF of 1 to 8 bits a pixel. Older imagecodecs cannot pack them, so NumPy does."""
    digits = np.unpackbits(values[..., None], axis=-1)[..., -bits:]
    packed = np.packbits(digits.reshape(*values.shape[:-1], -1), axis=-1)
    tifffile.imwrite(path, packed, photometric=photometric, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for page in file.pages:
            page.tags["ImageWidth"].overwrite(values.shape[-1])
            page.tags["BitsPerSample"].overwrite(bits)


GREY, PLANAR = {"photometric": "minisblack"}, {"planarconfig": "separate"}


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((6, 5, 3), "u2", {"photometric": "rgb", "compression": "lzw"}),
        ((6, 5, 4), "u1", {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        ((6, 5, 13), "u2", GREY | {"planarconfig": "contig"}),
        ((3, 6, 5), "u2", GREY | PLANAR | {"compression": "zlib"}),
        ((6, 5), "f4", {"byteorder": ">", "compression": "zlib", "predictor": True}),
        ((6, 5), "i2", {"byteorder": ">", "bigtiff": True}),
        ((6, 5), "i1", {}),
        ((20, 18), "f8", {"tile": (16, 16), "compression": "zstd"}),
        ((7, 6, 5), "u1", GREY | {"metadata": None}),
        ((4, 2, 6, 5), "u2", {"imagej": True, "metadata": {"axes": "ZCYX"}}),
        ((4, 2, 6, 5), "u2", GREY | {"ome": True, "metadata": {"axes": "TCYX"}}),
    ],
)
def test_a_tiff_keeps_every_value(tmp_path, shape, dtype, options):
    images = random((3, *shape), dtype)
    for at, image in enumerate(images):
        tifffile.imwrite(tmp_path / f"{at}.tif", image, **options)
    assert_array_equal(pixels(tmp_path), images)


@pytest.mark.parametrize(("bands", "photometric"), [(3, "rgb"), (5, "minisblack")])
def test_planar_and_interleaved_files_line_up(tmp_path, bands, photometric):
    image = random((5, 5, bands))
    tifffile.imwrite(tmp_path / "0.tif", image, photometric=photometric, planarconfig="contig")
    tifffile.imwrite(
        tmp_path / "1.tif", image.transpose(2, 0, 1), photometric=photometric, **PLANAR
    )
    assert_array_equal(pixels(tmp_path), [image, image])


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_grey_page_is_the_same_alone_and_in_a_stack(tmp_path, bits, photometric):
    pages = np.random.default_rng(0).integers(2**bits, size=(3, 6, 16)).astype("u1")
    for name, stored in [("alone", pages[0]), ("stack", pages)]:
        (tmp_path / name).mkdir()
        write_packed(tmp_path / name / "0.tif", stored, bits, photometric)
    with Image.open(stack := tmp_path / "stack" / "0.tif") as file:
        shown = [np.asarray(page.convert("L")) for page in ImageSequence.Iterator(file)]
    assert_array_equal(pixels(tmp_path / "alone"), shown[:1])
    assert_array_equal(pixels(tmp_path / "stack"), [shown])
    assert_array_equal(pixels(stack), shown)


@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 2), (6, 5, 3), (6, 5, 4)])
def test_a_png_keeps_16_bits(tmp_path, shape):
    imagecodecs.imwrite(tmp_path / "0.png", image := random(shape))
    assert_array_equal(pixels(tmp_path), [image])


def test_a_ppm_keeps_16_bits(tmp_path):
    image = random((6, 5, 3))
    (tmp_path / "0.ppm").write_bytes(b"P6 5 6 4095\n" + image.astype(">u2").tobytes())
    (tmp_path / "1.ppm").write_text("P3 5 6 4095\n" + " ".join(map(str, image.ravel())))
    assert_array_equal(pixels(tmp_path), [image, image])


@pytest.mark.parametrize(
    ("dtype", "code"), [("i2", "-9999"), ("u1", "255"), ("f4", "-3.4028234663852886e+38")]
)
def test_gdals_code_for_no_data_is_missing_only_in_files_that_state_it(tmp_path, dtype, code):
    images = random((3, 6, 5), dtype)
    images[:, 1, 2] = float(code)
    for at, image in enumerate(images):
        tifffile.imwrite(tmp_path / f"{at}.tif", image, **(nodata(code) if at == 1 else {}))
    expected = images.astype(float)
    expected[1, 1, 2] = np.nan
    assert_array_equal(pixels(tmp_path), expected)


def test_a_mask_marks_gaps_and_overviews_are_not_data(tmp_path):
    image, valid = random((6, 8, 3), "u1"), random((6, 8)) > 999
    tifffile.imwrite(tmp_path / "0.tif", image)
    with tifffile.TiffWriter(tmp_path / "1.tif") as file:
        file.write(image, metadata=None)
        file.write(valid, subfiletype=4, photometric="mask", metadata=None)
        file.write(image[::2, ::2], subfiletype=1, metadata=None)
    assert_array_equal(pixels(tmp_path), [image, np.where(valid[..., None], image, np.nan)])


@given(st.lists(st.sampled_from(["L", "LA", "RGB", "RGBA", "P", "1"]), min_size=1, max_size=4))
def test_mixed_images_get_every_channel_that_any_needs(tmp_path_factory, modes):
    folder, ink = tmp_path_factory.mktemp("mixed"), Image.fromarray(random((6, 5, 4), "u1"))
    for at, mode in enumerate(modes):
        (ink.quantize(8) if mode == "P" else ink.convert(mode)).save(folder / f"{at}.png")
    widest = "RGB" if {"RGB", "RGBA", "P"} & set(modes) else "L"
    widest += "A" if {"LA", "RGBA", "P"} & set(modes) else ""
    expected = [np.asarray(Image.open(path).convert(widest)) for path in sorted(folder.iterdir())]
    assert_array_equal(pixels(folder), expected)


def test_full_opacity_is_no_channel(tmp_path):
    image = random((6, 5, 3), "u1")
    for name in ("0.png", "1.tif"):
        Image.fromarray(image).convert("RGBA").save(tmp_path / name)
    assert_array_equal(pixels(tmp_path), [image, image])


def test_new_images_get_the_channels_of_the_model(tmp_path):
    for at, image in enumerate(random((4, 6, 5, 4), "u1")):
        Image.fromarray(image).save(tmp_path / f"{at}.png")
    job = {"input": str(tmp_path / "*.png"), "steps": ["pca"], "output": str(tmp_path / "out")}
    result, grey = dimpipe.run(job), Image.fromarray(random((6, 5), "u1"))
    grey.save(tmp_path / "new.bmp")
    dimpipe.apply(result, tmp_path / "new.bmp", tmp_path / "new")
    expected = dimpipe.load(result).transform(np.asarray(grey.convert("RGBA")).reshape(1, -1))
    np.testing.assert_allclose(dimpipe.read(tmp_path / "new").to_numpy(), expected, atol=1e-3)


@pytest.mark.parametrize("mode", ["P", "CMYK", "1"])
def test_a_tiff_that_encodes_a_picture_is_read_as_it_looks(tmp_path, mode):
    Image.fromarray(random((6, 5, 3), "u1")).convert(mode).save(path := tmp_path / "0.tif")
    assert_array_equal(pixels(tmp_path), [Image.open(path).convert("L" if mode == "1" else "RGB")])


def test_a_maps_palette_only_colours_its_values(tmp_path):
    image, colours = random((6, 5), "u1"), random((3, 256))
    tifffile.imwrite(tmp_path / "0.tif", image, colormap=colours, **nodata("255"))
    assert_array_equal(pixels(tmp_path), [image])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_pillow_turns_it(tmp_path, orientation):
    image = Image.fromarray(random((6, 5, 3), "u1"))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    for name in ("0.tif", "1.png"):
        image.save(tmp_path / name, exif=exif)
    assert_array_equal(
        pixels(tmp_path), [ImageOps.exif_transpose(Image.open(tmp_path / "1.png"))] * 2
    )


@pytest.mark.parametrize(
    "options",
    [
        GREY | {"byteorder": ">"},
        GREY | {"compression": "zlib"},
        {"imagej": True, "truncate": True, "metadata": {"axes": "TCYX"}},
        None,
    ],
)
def test_the_pages_of_a_lone_tiff_are_rows(tmp_path, options):
    movie, path = random((7, 2, 6, 5)), tmp_path / "movie.tif"
    if options:
        tifffile.imwrite(path, movie, **options)
    for frame in [] if options else movie:
        tifffile.imwrite(path, frame, append=True, **GREY)
    assert_array_equal(pixels(path), movie)
    assert_array_equal(pixels(tmp_path), [movie])


def test_lost_pages_and_unequal_ones_are_refused(tmp_path):
    pages, path = [Image.fromarray(page) for page in random((4, 6, 5), "u1")], tmp_path / "x.tif"
    pages[0].save(path, save_all=True, append_images=pages[1:])
    with tifffile.TiffFile(path) as file:
        last = file.pages[3].offset
    path.write_bytes(path.read_bytes()[: last - 1])
    with pytest.raises(DimpipeError, match="page 4 is lost"):
        dimpipe.read(path)
    pages[0].save(path, save_all=True, append_images=[pages[1].resize((9, 9))])
    with pytest.raises(DimpipeError, match="pages of several sizes"):
        dimpipe.read(path)


@settings(max_examples=150)
@given(
    st.sampled_from(["x.tif", "x.png"]), st.integers(0, 9999), st.integers(0, 255), st.booleans()
)
def test_an_altered_image_gives_rows_or_a_named_error(tmp_path, name, at, byte, cut):
    if name == "x.tif":
        tifffile.imwrite(tmp_path / name, random((2, 3, 4)), compression="zlib", **GREY)
    else:
        imagecodecs.imwrite(tmp_path / name, random((3, 4, 3)))
    whole = (tmp_path / name).read_bytes()
    at %= len(whole)
    (tmp_path / name).write_bytes(whole[:at] + (b"" if cut else bytes([byte]) + whole[at + 1 :]))
    try:
        assert dimpipe.read(tmp_path / name).to_numpy().size
    except DimpipeError as error:
        assert name in str(error)
