"""A build keeps to the reading of the archive that it replaces."""

import pytest

from nra_writer import SourceError
from tests.support.sources import picture, write


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_build_stops_until_the_manifest_states_a_changed_reading(project, in_folder, encrypt):
    source = write(project.folder / "pets", {"cat/1.jpg": picture(1), "dog/1.jpg": picture(2)})

    def publish(**stated):
        manifest = project.manifest("pets", source={"path": "pets", **stated}, archive={"encrypt": encrypt})
        project.publish(manifest, in_folder)
        return len(project.built)

    publish()
    write(source, {"emu/1.jpg": picture(3), "README.md": "Pets"})
    assert publish() == 2
    assert (b"{label}" in in_folder.all_bytes()) != encrypt
    write(source, {"answers.csv": "file,label\ncat/1.jpg,lynx\ndog/1.jpg,wolf\nemu/1.jpg,rhea\n"})
    with pytest.raises(SourceError, match="other tables are joined") as refusal:
        publish()
    assert len(project.built) == 2
    assert publish(**refusal.value.readings[1]) == 3
