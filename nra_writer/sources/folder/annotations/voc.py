"""Pascal VOC's annotations: one XML file for each picture, as labelImg and many other tools write it."""

from xml.etree import ElementTree

from nra_writer.sources.folder.annotations.shapes import Annotation, DrawnObject, box_around, numbers_of, stated_size

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def parse(text: str) -> Annotation:
    """Return the objects of an XML file. Corners are taken as they are written, as torchvision takes them."""
    if "<!ENTITY" in text:
        raise ValueError("it declares XML entities")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(f"it is no valid XML: {error}") from None
    if root.tag != "annotation":
        raise ValueError(f"its root is <{root.tag}>, and not <annotation>")
    objects = []
    # Only the direct children count. A person's <part>, such as a hand, has a name and a box too.
    for element in root.findall("object"):
        name = (element.findtext("name") or "").strip()
        corners = [element.findtext(f"bndbox/{corner}") for corner in _CORNERS]
        if not name or None in corners:
            raise ValueError("an <object> lacks its <name> or a corner of its <bndbox>")
        is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
        objects.append(
            DrawnObject(name, box_around(numbers_of(corners, "a <bndbox>")), flags={"difficult": is_difficult})
        )
    return Annotation(objects, stated_size(root.findtext("size/width"), root.findtext("size/height")))
