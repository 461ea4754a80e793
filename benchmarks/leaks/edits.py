"""These edits make the copies that are planted. No threshold was chosen on them."""

import io
import random
import string
import textwrap

from PIL import Image, ImageDraw, ImageEnhance, ImageOps

Turn = Image.Transpose


def encoded(image: Image.Image, format: str = "JPEG", **options) -> bytes:
    """Return the bytes of an image in a file format."""
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def reposted(image: Image.Image, draw: random.Random) -> bytes:
    """Encode an image as a site would store it: at 50 to 100% of its size, in JPEG or WebP of quality 50 to 90."""
    scale = draw.uniform(0.5, 1)
    small = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)
    return encoded(small, draw.choice(["JPEG", "JPEG", "WEBP"]), quality=draw.randint(50, 90))


def cropped(photo: Image.Image, most: float, draw: random.Random) -> Image.Image:
    """Crop the share `most` from one side, and a random share up to that from each other side."""
    left, top, right, bottom = draw.sample([most, *(draw.uniform(0, most) for _ in range(3))], 4)
    return photo.crop((photo.width * left, photo.height * top, photo.width * (1 - right), photo.height * (1 - bottom)))


def bordered(photo: Image.Image, draw: random.Random) -> Image.Image:
    """Add a border of a random colour and of uneven widths."""
    widths = tuple(round(photo.width * draw.uniform(0.03, 0.2)) for _ in range(4))
    return ImageOps.expand(photo, widths, tuple(draw.randbytes(3)))


def captioned(photo: Image.Image, draw: random.Random) -> Image.Image:
    """Write outlined capitals across the top and the bottom of a copy of the photo."""
    photo = photo.copy()
    pen = ImageDraw.Draw(photo)
    size = photo.height * draw.uniform(0.07, 0.11)
    for height, anchor in ((0.02, "ma"), (0.98, "md")):
        words = " ".join("".join(draw.choices(string.ascii_uppercase, k=draw.randint(2, 6))) for _ in range(3))
        place = photo.width / 2, photo.height * height
        pen.text(place, words, "white", anchor=anchor, font_size=size, stroke_width=3, stroke_fill="black")
    return photo


def watermarked(photo: Image.Image, draw: random.Random) -> Image.Image:
    """Tile an agency's name on a slant, and put its logo in a corner. Every such copy has the same marks."""
    layer = Image.new("RGBA", photo.size)
    pen = ImageDraw.Draw(layer)
    opacity = draw.randint(70, 140)
    for row, top in enumerate(range(0, photo.height, 110)):
        for left in range(-110 * (row % 2), photo.width, 220):
            pen.text((left, top), "stockphoto", (255, 255, 255, opacity), font_size=34, stroke_width=1)
    layer = layer.rotate(25, Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(layer)
    pen.circle((photo.width - 55, photo.height - 55), 42, (200, 30, 30, 230))
    pen.text((photo.width - 55, photo.height - 55), "SP", "white", anchor="mm", font_size=44)
    return Image.alpha_composite(photo.convert("RGBA"), layer).convert("RGB")


def _same_margins(photo: Image.Image) -> Image.Image:
    """Crop 2% from every side."""
    return ImageOps.crop(photo, (round(photo.width / 50), round(photo.height / 50)))


_QUARTERS = [Turn.ROTATE_90, Turn.ROTATE_180, Turn.ROTATE_270, Turn.TRANSPOSE, Turn.TRANSVERSE]
IMAGE_EDITS = {
    "JPEG quality 30": lambda photo, _: encoded(photo, quality=30),
    "half size": lambda photo, _: encoded(photo.resize((photo.width // 2, photo.height // 2))),
    "WebP": lambda photo, _: encoded(photo, "WEBP", method=0),
    "grey": lambda photo, _: encoded(photo.convert("L")),
    "20% brighter": lambda photo, _: encoded(ImageEnhance.Brightness(photo).enhance(1.2)),
    "2% cropped": lambda photo, _: encoded(_same_margins(photo)),
    "mirrored": lambda photo, draw: reposted(draw.choice([ImageOps.mirror, ImageOps.flip])(photo), draw),
    "turned": lambda photo, draw: reposted(photo.transpose(draw.choice(_QUARTERS)), draw),
    "15% cropped": lambda photo, draw: reposted(cropped(photo, 0.15, draw), draw),
    "15% cropped, mirrored": lambda photo, draw: reposted(ImageOps.mirror(cropped(photo, 0.15, draw)), draw),
    "30% cropped": lambda photo, draw: reposted(cropped(photo, 0.3, draw), draw),
    "border": lambda photo, draw: reposted(bordered(photo, draw), draw),
    "caption": lambda photo, draw: reposted(captioned(photo, draw), draw),
    "watermark": lambda photo, draw: reposted(watermarked(photo, draw), draw),
}


def respaced(text: str, draw: random.Random) -> str:
    """Change only a text's spacing: around its punctuation, and where its lines break."""
    for mark in ",.;:)'":
        text = text.replace(f" {mark}", mark)
    wrapped = textwrap.fill(text, draw.randint(30, 90), break_long_words=False, break_on_hyphens=False)
    return wrapped.replace(". ", ".  ")


def reworded(text: str, count: int, draw: random.Random) -> str:
    """Return the text with `count` words replaced, left out or put in."""
    words = text.split()
    places = [place for place, word in enumerate(words) if word.isalnum()]
    for place in draw.sample(places, count):
        new = "".join(draw.choices(string.ascii_lowercase, k=6))
        words[place] = draw.choice([new, "", f"{words[place]} {new}"])
    return " ".join(filter(None, words))


def shortest(text: str) -> str:
    """Return the first 50 words of a text. At that length, each change weighs most."""
    words = text.split()
    places = [place for place, word in enumerate(words) if word.isalnum()]
    return " ".join(words[: places[49] + 1])


TEXT_EDITS = {
    "other case": lambda text, draw: draw.choice([str.upper, str.lower, str.title])(text),
    "other spacing": respaced,
    "1 to 5 words changed": lambda text, draw: reworded(text, draw.randint(1, 5), draw),
    "all three": lambda text, draw: respaced(reworded(text, draw.randint(1, 5), draw), draw).lower(),
    "5 of 50 words changed": lambda text, draw: reworded(text, 5, draw),
}
