import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cnnreg.errors import InputError
from cnnreg.tables import Table, beside, is_image_name


def paths(text):
    return [row.path for row in Table(io.BytesIO(text.encode()), "list.csv")]


@pytest.mark.parametrize(
    "text",
    [
        "a b.jpg\nd/c.PNG\n",
        "\ufeffa b.jpg\r\n\r\nd\\c.PNG",
        "a b.jpg\rd/c.PNG\r",
        '"a b.jpg"\n  d/c.PNG  \n',
        "My photos, 2024\n\na b.jpg\nd/c.PNG\n",
        "All the .jpg files\npath\na b.jpg\nd/c.PNG\n",
        "Cats/dogs;;\nfile/path;class;\na b.jpg;cat;\nd/c.PNG;dog;\n",
        "01/02/2024\na b.jpg\nd/c.PNG\n",
        "# made by find\na b.jpg\n# more\nd/c.PNG\n",
        "path\na b.jpg\nd/c.PNG\n",
        "a b.jpg,cat\nd/c.PNG,dog\n",
        "a b.jpg\tcat\nd/c.PNG\tdog\n",
        "Images\nFile Name;class\na b.jpg;cat, tabby\n;\nd/c.PNG;dog\n",
        "sep=;\nid;path\n1;a b.jpg\n2;d/c.PNG\n",
        "Export,,\n,,\n,file,class\n0,a b.jpg,cat\n,file,class\n1,d/c.PNG,dog\n",
        "Klasse|Datei\ncat|a b.jpg\ndog|d/c.PNG\n",
        'note,file\n"two\nlines",a b.jpg\nx,d/c.PNG\n',
        "source,photo\nflickr,a b.jpg\nflickr,d/c.PNG\n",
        "file,mask\na b.jpg,m.png\nd/c.PNG,n.png\n",
        "a b.jpg 0\nd/c.PNG 1\n",
        "path label\r\n a b.jpg   tabby, cat \r\n\r\n# one more\r\nd\\c.PNG\tdog\r\n",
        '"a b.jpg" 0\nd/c.PNG\n',
    ],
)
def test_lists_as_people_save_them(text):
    assert paths(text) == ["a b.jpg", "d/c.PNG"]


@pytest.mark.parametrize(
    "names", [["Paris, France/1.jpg", "Rome; Italy/2.jpg"], ["3f9a", "77c1"], ["#1.jpg", "a.jpg (2).png"]]
)
def test_a_plain_list_keeps_whole_lines(names):
    assert paths("\n".join(names)) == names


@given(st.permutations(["a.jpg", "my a.jpg", "2024 trip/a  b.png", "old shard.tar.gz", "d/3f9a"]))
def test_paths_with_spaces_in_a_list_separated_by_spaces(names):
    table = Table(io.BytesIO("".join(f"{name} 7\n" for name in names).encode()), "list.txt")
    assert [row.cells for row in table] == [[name, "7"] for name in names]


@pytest.mark.parametrize("first", ["a b.tar", "s3://bucket/0.tar.gz", "d/3f9a"])
@pytest.mark.parametrize("row", ["{}\n", "{},7\n"])
def test_rows_above_the_first_image_are_not_taken_for_titles(first, row):
    names = [first, "b.ZIP", "c.jpg"]
    assert paths("My photos\n" + "".join(map(row.format, names))) == names
    assert paths("id,path\n" + "".join(f"1,{name}\n" for name in names)) == names


@pytest.mark.parametrize(
    "text",
    [
        "a.tar\nb.tar.gz",
        "Shards\n\na.tar\nb.tar.gz\n",
        "a.tar,10\nb.tar.gz,12\n",
        "images;shard\r\n10;a.tar\r\n12;b.tar.gz\r\n",
    ],
)
def test_lists_of_shards_have_the_same_layouts(text):
    assert paths(text) == ["a.tar", "b.tar.gz"]


@given(
    st.lists(st.text('ab,;|"é ', max_size=6).map(lambda stem: f"x{stem}.jpg"), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_reads_back_what_the_csv_module_writes(names, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("class", "file"), *(("a", name) for name in names)])
    assert paths(file.getvalue()) == names


def test_rows_know_their_lines():
    table = Table(io.BytesIO(b'title\nfile,note\na.jpg,"x\ny"\n\nb.jpg,z\n'), "list.csv")
    assert [row.line for row in table] == [3, 6]


def test_a_long_list_is_streamed():
    file = io.BytesIO(b"photo.jpg\n" * 1_000_000)
    table = Table(file, "list.txt")
    assert next(iter(table)).path == "photo.jpg"
    assert file.tell() < 100_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é.jpg".encode("latin-1"), "UTF-8"),
        ("a.jpg".encode("utf-16-le"), "UTF-8"),
        (b"x" * 1_000_000, "UTF-8"),
        (b'file,class\na.jpg,"cat\nb.jpg,dog\n', "line 2.*quotation"),
        (b"a.jpg 0\nb.jpg copy.jpg 1\n", "line 2.*may end with 'b.jpg'.*commas"),
        (b"1 a.jpg 0\n2 b.jpg 1\n", "line 1.*number in front.*commas"),
    ],
    ids=["latin-1", "utf-16", "endless line", "open quote", "two names", "numbered"],
)
def test_bad_lists_are_refused_with_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        list(Table(io.BytesIO(content), "list.csv"))


def test_paths_start_from_the_lists_folder():
    listed = ["./a.jpg", "/b.jpg", "s3://other/c.jpg"]
    assert beside("d", ".//a.jpg") == "d/a.jpg"
    assert [beside("s3://bucket/d", path) for path in listed] == ["s3://bucket/d/a.jpg", *listed[1:]]


def test_image_names():
    names = ["a.JPEG", "d/b.heic", "d/._a.jpg", ".DS_Store", "Thumbs.db", "a.jpg.txt"]
    assert list(filter(is_image_name, names)) == names[:2]
