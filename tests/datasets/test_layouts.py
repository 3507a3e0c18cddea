"""Folders and tables, as Kaggle, Roboflow, fast.ai, Hugging Face and universities lay them out."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

from cnnreg.datasets import Sample, class_names, match_classes, open_dataset, open_images
from cnnreg.errors import InputError
from tests.datasets.support import png, read, write

# Each: the images, the other files, the samples by split, and part of what the reader must say.
LAYOUTS = {
    "Kaggle, ids that the test images share": (
        "train/1.png train/2.png test/1.png test/2.png test/3.png",
        {"trainLabels.csv": "id,label\n1,ant\n2,bee\n", "sampleSubmission.csv": "id,label\n1,ant\n2,ant\n"},
        {"train": "train/1.png=ant train/2.png=bee"},
        "3 images without a class",
    ),
    "Kaggle, a doubled folder and lost zeros": (
        "train/train/007.jpg train/train/010.JPG",
        {"train.csv": ",id,has_cactus\n0,7,1\n1,10,0\n"},
        {"train": "train/train/007.jpg=1 train/train/010.JPG=0"},
        "",
    ),
    "Kaggle, numbers with a map and a test table": (
        "train_images/a.jpg train_images/b.jpg test_images/c.jpg train_masks/a.png train_masks/b.png",
        {
            "train.csv": "image_id,label,kfold\na.jpg,1,0\nb.jpg,0,1\n",
            "test.csv": "image_id\nc.jpg\n",
            "label_num_to_disease_map.json": '{"0": "rot", "1": "blight"}',
        },
        {"train": "train_images/a.jpg=blight train_images/b.jpg=rot"},
        "Not using the column 'kfold'",
    ),
    "Kaggle, one-hot with ids": (
        "images/Train_0.jpg images/Train_1.jpg images/Test_0.jpg",
        {
            "train.csv": "image_id,healthy,rust\nTrain_0,0.0,1.0\nTrain_1,1.0,0.0\n",
            "test.csv": "image_id\nTest_0\n",
        },
        {"train": "images/Train_0.jpg=rust images/Train_1.jpg=healthy"},
        "1 images without a class",
    ),
    "Kaggle, images in two folders": (
        "HAM_images_part_1/ISIC_1.jpg HAM_images_part_2/ISIC_2.jpg",
        {"HAM_metadata.csv": "lesion_id,image_id,dx,dx_type,age\nH1,ISIC_1,nv,h,5\nH2,ISIC_2,mel,h,\n"},
        {"train": "HAM_images_part_1/ISIC_1.jpg=nv HAM_images_part_2/ISIC_2.jpg=mel"},
        "",
    ),
    "Kaggle, a table of any name, from another machine": (
        "pics/a.jpg pics/b.jpg pics/c.jpg",
        {"zoo.csv": "filepaths,labels,data set\n/in/pics/a.jpg,ant,train\n/in/pics/b.jpg,bee,valid\n"},
        {"train": "pics/a.jpg=ant", "val": "pics/b.jpg=bee"},
        "1 images that no table lists",
    ),
    "Kaggle, classes in the names": (
        "train/cat.0.jpg train/cat.1.jpg train/dog.0.jpg train/dog.1.jpg test1/1.jpg",
        {},
        {"train": "train/cat.0.jpg=cat train/cat.1.jpg=cat train/dog.0.jpg=dog train/dog.1.jpg=dog"},
        "from the files' names",
    ),
    "Kaggle, splits under other names": (
        "seg_train/seg_train/sea/a.jpg seg_test/seg_test/sea/b.jpg seg_pred/seg_pred/c.jpg",
        {},
        {"train": "seg_train/seg_train/sea/a.jpg=sea", "test": "seg_test/seg_test/sea/b.jpg=sea"},
        "seg_pred",
    ),
    "Kaggle, a wrapper with a second copy": (
        "xray/training_set/ill/a.jpg xray/test_set/ill/b.jpg xray/xray/training_set/ill/a.jpg",
        {},
        {"train": "xray/training_set/ill/a.jpg=ill", "test": "xray/test_set/ill/b.jpg=ill"},
        "xray/xray, beside the splits",
    ),
    "GTSRB, with a table of icons": (
        "Train/0/a.png Train/1/b.png Test/c.png Meta/0.png",
        {
            "Train.csv": "Width,Roi.X1,ClassId,Path\n27,5,0,Train/0/a.png\n27,5,1,Train/1/b.png\n",
            "Test.csv": "Width,Roi.X1,ClassId,Path\n27,5,1,Test/c.png\n",
            "Meta.csv": "Path,ClassId,ShapeId\nMeta/0.png,0,1\n",
        },
        {"train": "Train/0/a.png=0 Train/1/b.png=1", "test": "Test/c.png=1"},
        "Meta.csv",
    ),
    "numbered folders, and a labels.csv of their names": (
        "myData/0/a.png myData/1/b.png",
        {"labels.csv": "ClassId,Name\n0,Stop\n1,Yield\n"},
        {"train": "myData/0/a.png=Stop myData/1/b.png=Yield"},
        "Naming the classes",
    ),
    "Kaggle, individuals": (
        "train/a.jpg train/b.jpg",
        {"train.csv": "Image,Id\na.jpg,w_1\nb.jpg,w_1\n"},
        {"train": "train/a.jpg=w_1 train/b.jpg=w_1"},
        "",
    ),
    "one-hot from NumPy, with a note": (
        "a.jpg b.jpg",
        {"labels.csv": "file,ant,target,note\na.jpg,1.0e+00,0.0e+00,seen\nb.jpg,0,1,new\n"},
        {"train": "a.jpg=ant b.jpg=target"},
        "",
    ),
    "class folders beside a log": (
        "ant/a.jpg bee/b.jpg",
        {"train.txt": "epoch 1, loss 0.3\nepoch 2, loss 0.2, best\n", "history.csv": "epoch,loss\n1,0.3\n"},
        {"train": "ant/a.jpg=ant bee/b.jpg=bee"},
        "",
    ),
    "Roboflow": (
        "train/a.jpg train/b.jpg train/c.jpg valid/d.jpg",
        {
            "train/_classes.csv": "filename,Unlabeled,bus,train\na.jpg,0,1,0\nb.jpg,0,0,1\nc.jpg,1,0,0\n",
            "valid/_classes.csv": "filename, bus, train\nd.jpg, 0, 1\n",
            "README.roboflow.txt": "Exported",
        },
        {"train": "train/a.jpg=bus train/b.jpg=train", "val": "valid/d.jpg=train"},
        "1 images without a class",
    ),
    "fast.ai, is_valid": (
        "train/a.jpg train/b.jpg",
        {"labels.csv": "name,label,is_valid\ntrain/a.jpg,ant,False\ntrain/b.jpg,bee,True\n"},
        {"train": "train/a.jpg=ant", "val": "train/b.jpg=bee"},
        "",
    ),
    "fast.ai, a list of held-out images": (
        "ant/1.jpg ant/2.jpg bee/1.jpg",
        {"valid.txt": "ant/2.jpg\n", "labels.txt": "ant\nbee\n"},
        {"train": "ant/1.jpg=ant bee/1.jpg=bee", "val": "ant/2.jpg=ant"},
        "",
    ),
    "fast.ai, labels.csv beside split folders": (
        "train/3/a.png train/7/b.png valid/3/c.png",
        {"labels.csv": "name,label\ntrain/3/a.png,0\ntrain/7/b.png,1\nvalid/3/c.png,0\n"},
        {"train": "train/3/a.png=0 train/7/b.png=1", "val": "valid/3/c.png=0"},
        "",
    ),
    "Imagenette": (
        "train/n01/a.JPEG val/n01/b.JPEG",
        {"noisy_imagenette.csv": "path,noisy_labels_0,is_valid\ntrain/n01/a.JPEG,n01,False\n"},
        {"train": "train/n01/a.JPEG=n01", "val": "val/n01/b.JPEG=n01"},
        "noisy_imagenette.csv",
    ),
    "Hugging Face, metadata.jsonl": (
        "data/train/a.png data/dev/b.png",
        {
            "data/train/metadata.jsonl": '{"file_name": "a.png", "label": "ant", "text": "An ant"}\n\n',
            "data/dev/metadata.jsonl": '{"file_name": "b.png", "labels": ["sea lion"]}\n',
        },
        {"train": "data/train/a.png=ant", "val": "data/dev/b.png=sea lion"},
        "",
    ),
    "Hugging Face, captions beside class folders": (
        "ant/a.png bee/b.png",
        {"metadata.csv": "file_name,text\nant/a.png,An ant\nbee/b.png,A bee\n"},
        {"train": "ant/a.png=ant bee/b.png=bee"},
        "",
    ),
    "class folders, and a table of splits": (
        "ant/a.png ant/b.png bee/c.png",
        {"splits.csv": "file,set\nant/a.png,train\nant/b.png,test\nbee/c.png,train\n"},
        {"train": "ant/a.png=ant bee/c.png=bee", "test": "ant/b.png=ant"},
        "",
    ),
    "classes in one table, splits in others": (
        "images/a1.png images/b2.png images/c3.png",
        {"labels.csv": "Nummer;Tier\na1;ant\nb2;bee\nc3;ant\n", "splits/val.txt": "c3\n"},
        {"train": "images/a1.png=ant images/b2.png=bee", "val": "images/c3.png=ant"},
        "",
    ),
    "splits inside the classes": (
        "ant/train/a.png ant/test/b.png bee/train/c.png bee/test/d.png",
        {},
        {"train": "ant/train/a.png=ant bee/train/c.png=bee", "test": "ant/test/b.png=ant bee/test/d.png=bee"},
        "",
    ),
    "a split among the classes": (
        "ant/a.png bee/b.png val/ant/c.png",
        {},
        {"train": "ant/a.png=ant bee/b.png=bee", "val": "val/ant/c.png=ant"},
        "",
    ),
    "a flat test folder among the classes": (
        "ant/a.png test/c.png",
        {},
        {"train": "ant/a.png=ant test/c.png=test"},
        "test for a class",
    ),
    "a repository with figures": (
        "insects/train/ant/a.png insects/train/bee/b.png figures/c.png",
        {},
        {"train": "insects/train/ant/a.png=ant insects/train/bee/b.png=bee"},
        "figures, beside the data set",
    ),
    "a table that corrects the folders": (
        "ant/a.png ant/b.png",
        {"labels.csv": "file,class\nant/a.png,ant\nant/b.png,bee\n"},
        {"train": "ant/a.png=ant ant/b.png=bee"},
        "ant/b.png, which it calls 'bee'",
    ),
    "classes with and without masks": (
        "mask/a.png no_mask/b.png _none/c.png d.png",
        {},
        {"train": "mask/a.png=mask no_mask/b.png=no_mask", "no_class": "_none/c.png=_none"},
        "1 images without a class",
    ),
    "bare names that repeat in class folders": (
        "all/ant/1.png all/bee/1.png",
        {"labels.csv": "file,class\n1.png,bee\n1.png,ant\n"},
        {"train": "all/bee/1.png=bee all/ant/1.png=ant"},
        "",
    ),
    "Food-101": (
        "images/pie/1.jpg images/pie/2.jpg images/soup/3.jpg",
        {"meta/train.txt": "pie/1\nsoup/3\n", "meta/test.txt": "pie/2\n", "meta/labels.txt": "Pie\nSoup\n"},
        {"train": "images/pie/1.jpg=pie images/soup/3.jpg=soup", "test": "images/pie/2.jpg=pie"},
        "",
    ),
    "DTD, the first of ten divisions": (
        "images/dotted/a.jpg images/dotted/b.jpg",
        {
            f"labels/{split}{n}.txt": f"dotted/{'ab'[(n + at + 1) % 2]}.jpg\n"
            for at, split in enumerate(["train", "val"])
            for n in (1, 2, 10)
        },
        {"train": "images/dotted/a.jpg=dotted", "val": "images/dotted/b.jpg=dotted"},
        "train2.txt",
    ),
    "MIT Indoor": (
        "Images/bar/a.jpg Images/bar/b.jpg Images/gym/c.jpg",
        {"TrainImages.txt": "bar/a.jpg\n", "TestImages.txt": "gym/c.jpg\n"},
        {"train": "Images/bar/a.jpg=bar", "test": "Images/gym/c.jpg=gym"},
        "1 images that no table lists",
    ),
    "Tiny ImageNet": (
        "train/n01/images/a.JPEG train/n02/images/b.JPEG val/images/val_0.JPEG test/images/test_0.JPEG",
        {"val/val_annotations.txt": "val_0.JPEG\tn02\t0\t32\t44\t62\n", "wnids.txt": "n01\nn02\n"},
        {
            "train": "train/n01/images/a.JPEG=n01 train/n02/images/b.JPEG=n02",
            "val": "val/images/val_0.JPEG=n02",
        },
        "1 images without a class",
    ),
    "Places365": (
        "data_256/a/airfield/1.jpg data_256/b/bar/1.jpg val_256/v1.jpg",
        {
            "places365_train_standard.txt": "/a/airfield/1.jpg 0\n/b/bar/1.jpg 1\n",
            "places365_val.txt": "v1.jpg 1\n",
            "categories_places365.txt": "/a/airfield 0\n/b/bar 1\n",
        },
        {
            "train": "data_256/a/airfield/1.jpg=/a/airfield data_256/b/bar/1.jpg=/b/bar",
            "val": "val_256/v1.jpg=/b/bar",
        },
        "",
    ),
    "CUB-200": (
        "CUB/images/001.Auk/a.jpg CUB/images/002.Tern/b.jpg",
        {
            "CUB/images.txt": "1 001.Auk/a.jpg\n2 002.Tern/b.jpg\n",
            "CUB/image_class_labels.txt": "1 1\n2 2\n",
            "CUB/train_test_split.txt": "1 0\n2 1\n",
            "CUB/classes.txt": "1 001.Auk\n2 002.Tern\n",
        },
        {"train": "CUB/images/002.Tern/b.jpg=Tern", "test": "CUB/images/001.Auk/a.jpg=Auk"},
        "",
    ),
    "Oxford-IIIT Pet": (
        "images/Maine_Coon_1.jpg images/pug_2.jpg annotations/trimaps/pug_2.png",
        {"annotations/trainval.txt": "Maine_Coon_1 21 1 7\n", "annotations/test.txt": "pug_2 26 2 17\n"},
        {"train": "images/Maine_Coon_1.jpg=Maine_Coon", "test": "images/pug_2.jpg=pug"},
        "",
    ),
    "FGVC-Aircraft": (
        "data/images/01.jpg data/images/02.jpg data/images/03.jpg",
        {
            f"data/images_variant_{split}.txt": f"0{n} Cessna 172\n"
            for n, split in enumerate(["train", "val", "test"], 1)
        },
        {split: f"data/images/0{n}.jpg=Cessna 172" for n, split in enumerate(["train", "val", "test"], 1)},
        "",
    ),
    "Kaggle's ImageNet": (
        "ILSVRC/Data/CLS-LOC/train/n01/a.JPEG ILSVRC/Data/CLS-LOC/val/v.JPEG",
        {"LOC_val_solution.csv": "ImageId,PredictionString\nv,n01 1 2 3 4 n01 5 6 7 8 \n"},
        {"train": "ILSVRC/Data/CLS-LOC/train/n01/a.JPEG=n01", "val": "ILSVRC/Data/CLS-LOC/val/v.JPEG=n01"},
        "",
    ),
    "a flag for each held-out split": (
        "a.png b.png c.png",
        {"labels.csv": "file,label,is_train,is_valid,is_test\na.png,x,1,0,0\nb.png,y,0,1,0\nc.png,x,0,0,1\n"},
        {"train": "a.png=x", "val": "b.png=y", "test": "c.png=x"},
        "",
    ),
    "a column that mentions a split by chance": (
        "a.png b.png",
        {"labels.csv": "file,label,method\na.png,x,rapid test\nb.png,y,rapid test\n"},
        {"train": "a.png=x b.png=y"},
        "",
    ),
    "a column of splits with a gap": (
        "a.png b.png c.png",
        {"labels.csv": "file,label,phase\na.png,x,train\nb.png,y,test\nc.png,x,\n"},
        {"train": "a.png=x b.png=y c.png=x"},
        "Not using the column 'phase'",
    ),
    "the classes -1 and 1": (
        "a.png b.png c.png d.png",
        {"train.csv": "file,label\na.png,-1\nb.png,1\n", "test.csv": "file,label\nc.png,-1\nd.png,1\n"},
        {"train": "a.png=-1 b.png=1", "test": "c.png=-1 d.png=1"},
        "",
    ),
    "a training list that includes the held-out one": (
        "a.png b.png c.png",
        {"trainval.txt": "a.png 0\nb.png 1\nc.png 1\n", "val.txt": "c.png 1\n"},
        {"train": "a.png=0 b.png=1", "val": "c.png=1"},
        "Not training on 1 images",
    ),
    "classes in one table and splits in another": (
        "a.png b.png",
        {
            "metadata.csv": "file,label\na.png,x\nb.png,y\n",
            "splits.csv": "file,split\na.png,test\nb.png,train",
        },
        {"train": "b.png=y", "test": "a.png=x"},
        "",
    ),
    "class folders with metadata about something else": (
        "cat/a.png dog/b.png",
        {"metadata.csv": "file,camera\ncat/a.png,canon\ndog/b.png,nikon\n"},
        {"train": "cat/a.png=cat dog/b.png=dog"},
        "Not using the column 'camera'",
    ),
    "a table of held-out images whose names recur in the class folders": (
        "train/ant/1.png train/bee/1.png val/1.png val/2.png",
        {"val.csv": "file,label\n1.png,ant\n2.png,bee\n"},
        {"train": "train/ant/1.png=ant train/bee/1.png=bee", "val": "val/1.png=ant val/2.png=bee"},
        "",
    ),
    "a mask among the classes": (
        "bus/a.png mask/b.png train/c.png",
        {},
        {"train": "bus/a.png=bus mask/b.png=mask train/c.png=train"},
        "",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    images, files, expected, remark = LAYOUTS[layout]
    write(tmp_path, *images.split(), **files)
    splits, said = read(tmp_path)
    assert splits == expected
    assert remark in said
    assert ("Not using" in said or "Leaving out" in said) <= bool(remark)


def test_a_path_from_the_working_folder(tmp_path, monkeypatch):
    for number, (images, files, expected, remark) in enumerate(LAYOUTS.values()):
        write(tmp_path / str(number), *images.split(), **files)
        monkeypatch.chdir(tmp_path / str(number))
        splits, said = read(".")
        assert splits == expected
        assert ("Leaving out" in said) <= bool(remark)


def test_one_split_counts_its_classes_as_the_whole_does(tmp_path):
    images = ("train/1/a.png", "train/2/a.png", "train/3/a.png", "test/1/a.png", "test/2/a.png")
    write(tmp_path, *images, **{"classes.txt": "ant\nbee\ncat\n"})
    splits, said = read(tmp_path / "test")
    assert splits == {"train": "1/a.png=ant 2/a.png=bee"}
    assert "1 is 'ant'" in said


@pytest.mark.parametrize(("other", "expected"), [(3, "a.png=ant b.png=bee"), (0, "a.png=bee b.png=cat")])
@pytest.mark.parametrize("layout", ["train.csv", "train/labels.csv", "train/CLASS"])
def test_a_table_given_alone_counts_its_classes_as_the_other_splits_do(tmp_path, other, expected, layout):
    files = {"test.csv": "file,label\na.png,1\nb.png,2\n", "classes.txt": "ant\nbee\ncat\n"}
    if layout.endswith(".csv"):
        write(tmp_path, "c.png", "train/c.png", **{layout: f"file,label\nc.png,{other}\n"})
    else:
        write(tmp_path, f"train/{other}/c.png")
    write(tmp_path, "a.png", "b.png", **files)
    assert read(tmp_path / "test.csv", tmp_path)[0] == {"train": expected}


def test_names_that_could_count_from_0_or_1_are_refused_until_they_are_numbered(tmp_path):
    files = {"test.csv": "file,label\na.png,1\nb.png,2\n", "classes.txt": "ant\nbee\ncat\n"}
    write(tmp_path, "a.png", "b.png", **files)
    with pytest.raises(InputError, match=r"class 1 could be 'bee' or 'ant'.*classes\.txt counts from 0 or 1"):
        open_dataset(tmp_path / "test.csv")
    assert len(open_images(tmp_path / "test.csv")) == 2  # which needs no classes
    write(tmp_path, **{"classes.txt": "1 ant\n2 bee\n3 cat\n"})
    assert read(tmp_path / "test.csv", tmp_path)[0] == {"train": "a.png=ant b.png=bee"}


def test_matlab_lists(tmp_path):
    write(tmp_path / "flowers", *(f"jpg/image_0000{n}.jpg" for n in range(1, 7)))
    savemat(tmp_path / "flowers/imagelabels.mat", {"labels": np.uint8([[77, 77, 1, 1, 77, 1]])})
    savemat(tmp_path / "flowers/setid.mat", {"trnid": [[1, 3]], "valid": [[2, 4]], "tstid": [[6, 5]]})
    assert read(tmp_path / "flowers")[0]["test"] == "jpg/image_00006.jpg=1 jpg/image_00005.jpg=77"

    write(tmp_path / "dogs", *(f"Images/n01-pug/{n}.jpg" for n in range(4)))
    for split, numbers in (("train", (0, 1)), ("test", (2, 3))):
        files = np.array([[f"n01-pug/{n}.jpg"] for n in numbers], object)
        savemat(tmp_path / f"dogs/{split}_list.mat", {"file_list": files})
    assert read(tmp_path / "dogs")[0]["test"] == "Images/n01-pug/2.jpg=n01-pug Images/n01-pug/3.jpg=n01-pug"

    write(tmp_path / "cars", "cars_train/1.jpg", "cars_train/2.jpg", "cars_test/1.jpg", "devkit/x.png")
    savemat(tmp_path / "cars/devkit/cars_meta.mat", {"class_names": np.array(["Audi", "BMW"], object)})
    rows = np.array([(2, "1.jpg"), (1, "2.jpg")], [("class", "O"), ("fname", "O")])
    savemat(tmp_path / "cars/devkit/cars_train_annos.mat", {"annotations": rows})
    splits, said = read(tmp_path / "cars")
    assert splits == {"train": "cars_train/1.jpg=BMW cars_train/2.jpg=Audi"}
    assert "1 images without a class" in said


def test_metadata_in_parquet(tmp_path):
    write(tmp_path, "a.png", "b.png")
    table = pa.table({"file_name": ["a.png", "b.png"], "label": ["ant", "bee"]})
    pq.write_table(table, tmp_path / "metadata.parquet")
    assert read(tmp_path) == ({"train": "a.png=ant b.png=bee"}, "")


def test_a_missing_image_is_never_replaced_by_its_namesake(tmp_path):
    write(tmp_path, "train/1.png", "train/2.png", *(f"test/{n}.png" for n in range(1, 5)))
    write(tmp_path, **{"labels.csv": "id,label\n1,ant\n2,bee\n3,ant\n"})
    assert read(tmp_path)[0] == {"train": "train/1.png=ant train/2.png=bee 3=ant"}


@pytest.mark.parametrize(
    ("images", "files", "message"),
    [
        ("small/a.png large/a.png", {"train.csv": "id,label\na,ant\n"}, "could mean .*a.png or .*a.png"),
        ("x/a.png x/a.jpg", {"train.csv": "id,label\na,ant\n"}, "could mean .*a.jpg or .*a.png"),
        ("", {"train.csv": "id,label\na1,ant\n", "train.zip": ""}, "such as 'a1', are not in .*; unpack"),
        ("p/a.png q/b.png", {"labels.csv": "file,class\nc.png,ant\n"}, "such as 'c.png', are not in"),
        ("a.png", {"labels.csv": "file,class,split\na.png,ant,spare\n"}, "line 2 has the split 'spare'"),
        ("a.png", {"_classes.csv": "filename,ant,bee\na.png,1,1\n"}, "1 images have several classes each"),
        ("a.png", {"train.csv": "image_name,tags\na,haze road\n"}, "a.png is both 'haze' and 'road'"),
        ("a.png", {"metadata.jsonl": '{"file_name": "a.png"}\n{'}, "line 2 is not a JSON object"),
        ("a.png b.png", {"labels.csv": "file,label\na.png,0\nb.png,NaN\n"}, "line 3 has no class"),
        (
            "a.png b.png",
            {"labels.csv": "file,label,is_valid\na.png,ant,0\nb.png,,0\n"},
            "line 3 has no class",
        ),
        (
            "a.png",
            {"labels.csv": "file,ant,bee\n" + "a.png,1,0\n" * 9 + "a.png,x,0"},
            "line 11 has 'x' under",
        ),
        ("a.png", {"labels.csv": "file,ant,bee\n,-,-\na.png,1,0\n"}, "line 2"),
        ("a.png", {"metadata.csv": "file,age,sex\na.png,7,f\n"}, "which of '7', 'f' is the class"),
        ("IMG_1.jpg IMG_2.jpg DSC_1.jpg DSC_2.jpg", {}, "no labelled images, though it has 4"),
        ("train/a.jpg test/b.jpg", {}, "no labelled images, though it has 2"),
    ],
)
def test_errors_name_the_cause(tmp_path, images, files, message):
    write(tmp_path, *images.split(), **files)
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path)


def test_work_without_classes_is_not_stopped_by_a_table_of_other_things(tmp_path):
    write(
        tmp_path,
        "a.png",
        "b.png",
        **{"prices.csv": "id,price\n7,1\n", "metadata.csv": "file,x,y\na.png,3,4\n"},
    )
    assert len(open_images(tmp_path)) == 2


def test_one_split_gets_the_names_of_the_whole(tmp_path):
    names = json.dumps({"2": "aster", "1": "rose"})
    write(tmp_path, "train/1/a.png", "train/2/b.png", "test/2/c.png", **{"cat_to_name.json": names})
    assert class_names(open_dataset(tmp_path).train) == ("rose", "aster")
    samples = open_dataset(tmp_path / "test").for_evaluation
    assert match_classes(samples, ["rose", "aster"]) == match_classes(samples, ["1", "2"]) == [1]


def test_a_stated_number_settles_a_name_only_where_the_other_names_agree():
    samples = [Sample("a", label, number=at) for at, label in enumerate(["ant", "bee", "crane2"])]
    assert match_classes(samples, ["ant", "bee", "crane"]) == [0, 1, 2]
    assert match_classes(samples, ["LABEL_0", "LABEL_1", "LABEL_2"]) == [0, 1, 2]
    with pytest.raises(InputError, match="lacks: 'crane2'"):
        match_classes(samples, ["bee", "ant", "crane"])


def test_a_table_may_give_both_a_name_and_a_number(tmp_path):
    write(tmp_path, "a.png", "b.png", **{"labels.csv": "file,label,label_name\na.png,1,ant\nb.png,0,bee\n"})
    assert class_names(open_dataset(tmp_path).train) == ("bee", "ant")


def test_a_few_contradictions_are_left_out_and_listed(tmp_path):
    write(
        tmp_path, *(f"train/{label}/{n}.png" for label in ("ant", "bee") for n in range(3)), "val/bee/a.png"
    )
    for target in ("train/bee/copy.png", "train/Ant/copy.png"):
        write(tmp_path, **{target: (tmp_path / f"train/ant/{int('Ant' in target)}.png").read_bytes()})
    splits, said = read(tmp_path)
    assert "ant/0.png" not in splits["train"]
    assert "bee/copy.png" not in splits["train"]
    assert "Ant/copy.png" in splits["train"]
    assert f"ant/0.png is 'ant', but the identical {tmp_path}/train/bee/copy.png is 'bee'" in said
    said = []
    assert len(open_dataset(tmp_path, said.append, for_evaluation=True).for_evaluation) == 1
    assert said == [f"Using the val split of {tmp_path}"]


def test_many_contradictions_stop_the_command(tmp_path):
    write(tmp_path / "a", *(f"{label}/{n}.png" for label in ("ant", "bee") for n in range(6)))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.move(tmp_path / "b", tmp_path / "a/leaves")
    with pytest.raises(InputError, match="24 images are identical copies under different classes"):
        open_dataset(tmp_path / "a")
    assert len(open_images(tmp_path / "a")) == 24


def test_files_that_differ_only_at_their_end_are_not_copies(tmp_path):
    image = png() + bytes(2000)
    write(tmp_path, **{"ant/a.png": image + b"1", "bee/b.png": image + b"2"})
    assert read(tmp_path) == ({"train": "ant/a.png=ant bee/b.png=bee"}, "")
