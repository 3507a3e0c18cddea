import pytest

from cnnreg.datasets.boxes import open_boxes, survey
from cnnreg.errors import CnnregError, InputError
from tests.locating.support import as_camera_saves, scene

EXPECTED = {
    "a.jpg": [("blue", (50.5, 5, 70, 25)), ("red", (10, 20, 40, 60))],
    "empty.jpg": [],
}


def read(folder, text, **options):
    (folder / "boxes.csv").write_text(text)
    scenes = open_boxes(folder / "boxes.csv", **options)
    return {each.image.source.removeprefix(f"{folder}/"): list(each.objects) for each in scenes}


@pytest.mark.parametrize(
    "text",
    [
        "file,class,x0,y0,x1,y1\na.jpg,red,10,20,40,60\na.jpg,blue,50.5,5,70,25\nempty.jpg,,,,,\n",
        "\ufeffMy boxes\r\n\r\nFile;Class;X0;Y0;X1;Y1\r\nempty.jpg\r\n"
        "a.jpg;blue;50,5;5;70;25\r\n./a.jpg;red;10;20;40;60",
        "path,x1,y1,x2,y2,label\na.jpg,10,20,40,60,red\nempty.jpg,,,,,\na.jpg,50.5,5,70,25,blue\na.jpg,10,20,40,60,red",
        "filename,width,height,class,xmin,xmax,ymin,ymax\na.jpg,80,60,red,10,40,20,60\n"
        "a.jpg,80,60,blue,50.5,70,5,25\nempty.jpg,80,60",
        "image\tlabel\tLeft (px)\tTop (px)\tWidth (px)\tHeight (px)\na.jpg\tred\t10\t20\t30\t40\n"
        "a.jpg\tblue\t50.5\t5\t19.5\t20\nempty.jpg",
    ],
)
def test_every_usual_form_gives_the_same_scenes(tmp_path, text):
    assert read(tmp_path, text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "header"),
        ("a.jpg,red,10,20,40,60", "header"),
        ("file,class,x,y,w,h\na.jpg,red,10,20,40,60", "header"),  # the centre, or a corner?
        ("file,class,x1,y1,x2,y2,x3,y3\na.jpg,red,1,2,3,4,5,6", "header"),
        ("HEAD", "no boxes"),
        ("HEAD\na.jpg,red,0.1,0.2,0.4,0.6", "fractions"),
        ("HEAD\na.jpg,red,40,20,10,60", r"line 2: the box from \(40, 20\) to \(10, 60\) is empty"),
        ("HEAD\na.jpg,red,10,20,40", "line 2 lacks its corners"),
        ("HEAD\na.jpg,,10,20,40,60", "line 2 lacks its class"),
        ("HEAD\na.jpg,red,10,20,nan,60", "line 2: write 'nan'"),
        ('HEAD\na.jpg,red,10,20,"1,040",60', "line 2: write '1,040'"),
        ("HEAD\na.jpg,red,10,5,20,40,60", "line 2 has more cells"),
        ("HEAD\na.jpg,red,10,20,40,60\nTotal,,10,20,40,60", "line 3: 'Total' is not an image"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(CnnregError, match=message):
        read(tmp_path, text.replace("HEAD", "file,class,x0,y0,x1,y1"))


def test_a_split_column_keeps_test_images_out_of_training(tmp_path):
    text = "file,class,x0,y0,x1,y1,split\na.jpg,red,1,2,3,4,train\nb.jpg,red,1,2,3,4,test"
    assert list(read(tmp_path, text)) == ["a.jpg"]
    assert list(read(tmp_path, text, for_evaluation=True)) == ["b.jpg"]


def test_boxes_are_in_the_upright_image(tmp_path):
    (tmp_path / "a.jpg").write_bytes(as_camera_saves(scene((200, 100)), 6))
    path, remarks = tmp_path / "boxes.csv", []
    path.write_text("file,class,x0,y0,x1,y1\na.jpg,red,150,-2,203,50\nlost.jpg,red,1,2,3,4")
    (example,) = survey(open_boxes(path), ["green", "red"], (), remarks.append)
    assert (example.classes, example.boxes.tolist()) == ([1], [[0.75, 0, 1, 0.5]])
    assert ["lost.jpg" in remark for remark in remarks] == [True]

    path.write_text("file,class,x0,y0,x1,y1\na.jpg,red,0,150,50,200")  # as the file stores it
    with pytest.raises(InputError, match="line 2: the box leaves its image, which is 200×100"):
        survey(open_boxes(path), ["red"], (), remarks.append)
