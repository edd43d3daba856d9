"""`read_annotations` on the files that real tools write."""

import json
import math
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ioukit
from ioukit.datasets import read_annotations
from ioukit.lab.experiments import read_pairs

SQUARE = "0 0 10 0 10 10 0 10"
KITTI_CAR = "Car 0.00 0 -1.58 587 173 614 200 1.5 1.6 4 -0.6 1.7 46 0"
KITTI_DONT_CARE = "DontCare -1 -1 -10 503 169 590 190 -1 -1 -1 -1000 -1000 -1000 -10"
BNDBOX = "<bndbox><xmin>5</xmin><ymin>6</ymin><xmax>45</xmax><ymax>14</ymax></bndbox>"


def format_xml(name="cat", box=BNDBOX):
    return f"<annotation><object><name>{name}</name>{box}</object></annotation>"


@pytest.fixture
def read(write_files):
    def read_files(files, path="d", **options):
        write_files({f"d/{name}": content for name, content in files.items()})
        return read_annotations(path, **options)

    return read_files


def test_cvat_rotation_is_clockwise_about_the_center(read):
    entries = [{"bbox": [12, 20, 40, 8], "attributes": {"rotation": angle}} for angle in (30.0, 0)]
    annotations = read({"a.json": {"annotations": entries}}, "d/a.json")
    expected = [[32, 24, 40, 8, math.pi / 6], [32, 24, 40, 8, 0]]
    np.testing.assert_allclose(annotations.convert_shapes("cxcywh_rad").shapes, expected)
    assert annotations.notes == ["Boxes rotated by CVAT's attribute: 1."]


def test_rotated_labels_are_evaluated_against_axis_aligned_detections(write_files, run_command):
    entry = {"image_id": 1, "category_id": 1, "bbox": [12, 20, 40, 8]}
    write_files({"a.json": [entry | {"attributes": {"rotation": 90}}], "b.json": [entry | {"score": 1}]})
    assert run_command("eval a.json b.json")["ap50"] == 0


@pytest.mark.parametrize("keys", [["rbox", "poly"], ["poly"]])
def test_ultralytics_obb_results(keys, write_files, run_command):
    shapes = {"rbox": [30, 20, 40, 20, math.pi / 2], "poly": [20, 0, 40, 0, 40, 40, 20, 40]}
    result = {"image_id": "a", "file_name": "a.png", "category_id": "ship", "score": 0.9}
    write_files({"b.json": [result | {key: shapes[key] for key in keys}], "l/a.txt": "20 0 40 0 40 40 20 40 ship 0"})
    assert run_command("eval l b.json")["ap"] == pytest.approx(1)


def test_lvis_images_are_named_by_url(read):
    image = {"id": 9, "coco_url": "http://example.org/val2017/009.jpg", "not_exhaustive_category_ids": []}
    annotations = read({"a.json": {"images": [image], "annotations": []}}, "d/a.json")
    assert annotations.images.names == {9: "val2017/009.jpg"}
    assert annotations.image_class_ids == {9: {"neg_category_ids": [], "not_exhaustive_category_ids": []}}


def test_nan_is_null_outside_strings(read):
    text = '[{"bbox": [1, 2, 3, 4], "area": NaN, "depth": -Infinity, "image_id": "NaN \\" NaN"}]'
    assert read({"a.json": text}, "d/a.json").images.shape_ids == ['NaN " NaN']


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.txt": "0 .1 .4 .3 .2 .6 .3 .5 .8 .2 .7"}, [0.35, 0.5, 0.5, 0.6]),
        ({"a.txt": "0 .1 .1 .5 .1 .3 .3"}, [0.3, 0.2, 0.4, 0.2]),
        ({"a.txt": "0 .1 .1 .5 .1 .5 .3 .1 .3\n0 .5 .5 .2 .2"}, [0.3, 0.2, 0.4, 0.2]),
        ({"a.txt": "0 .1 .1 .5 .1 .5 .3 .1 .3", "data.yaml": "names: [a]\ntask: segment"}, [0.3, 0.2, 0.4, 0.2]),
        ({"a.txt": "0 .5 .5 .2 .2 .45 .45 2 0 0 0\n0 .5 .5 .2 .2"}, [0.5, 0.5, 0.2, 0.2]),
        ({"a.txt": "0 .5 .5 .2 .2 .45 .45 1"}, [0.5, 0.5, 0.2, 0.2]),
        ({"a.txt": "0 .5 .5 .2 .2 .45 .45 .55 .45 .5 .58"}, [0.5, 0.5, 0.2, 0.2]),
        ({"a.txt": "0 .5 .5 .2 .2 .45 .45 .9 .55 .55 .8 0.7"}, [0.5, 0.5, 0.2, 0.2]),
        ({"a.txt": "0 .5 .5 .2 .2 .9 .9 .1 .1", "data.yaml": "names: [a]\nkpt_shape: [2, 2]"}, [0.5, 0.5, 0.2, 0.2]),
    ],
    ids=["polygon", "triangle", "mixed", "task", "pose", "one keypoint", "no visibility", "detection", "kpt_shape"],
)
def test_yolo_rows_give_their_bounding_boxes(files, expected, read):
    annotations = read(files)
    assert (annotations.fmt, annotations.is_normalized, len(annotations.notes)) == ("cxcywh", True, 1)
    np.testing.assert_allclose(annotations.shapes[0], expected)


@pytest.mark.parametrize("file_name", ["classes.txt", "obj.names", "_darknet.labels", "coco.names"])
def test_class_names_come_from_the_dataset_root(file_name, read):
    annotations = read({"labels/val/a.txt": "1 .5 .5 .2 .2", file_name: "no\r\n007\r\n"}, "d/labels/val")
    assert annotations.classes.list_shape_names() == ["007"]


def test_yaml_names_stay_text(read):
    annotations = read({"a.txt": "0 .5 .5 .2 .2", "data.yaml": "names: [no, off, 010, 1.10, null, 12:30]"})
    assert list(annotations.classes.names.values()) == ["no", "off", "010", "1.10", "null", "12:30"]


@pytest.mark.parametrize(
    ("text", "name", "difficult"),
    [("Boeing 737 1", "Boeing 737", 1), ("Boeing 737", "Boeing 737", 0), ("737 MAX 0", "737 MAX", 0), ("Ab", "Ab", 0)],
)
def test_dota_class_names_stay_as_written(text, name, difficult, read):
    annotations = read({"a.txt": f"Exported 2027-01-08 10:30:00, v1.2\n{SQUARE} {text}"})
    assert (annotations.classes.shape_ids, annotations.attributes["difficult"].tolist()) == ([name], [difficult])


@given(st.permutations([(10, 10), (90, 15), (80, 40), (5, 50)]))
def test_corners_in_any_order_give_the_convex_quadrilateral(tmp_path_factory, corners):
    path = tmp_path_factory.getbasetemp() / "corners.txt"
    path.write_text(" ".join(str(value) for corner in corners for value in corner) + " shed 0")
    annotations = read_annotations(path)
    x, y = annotations.shapes[0].T
    assert abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 == 2500
    assert bool(annotations.notes) == (annotations.shapes[0].tolist() != list(map(list, corners)))


def test_concave_quadrilateral_is_unchanged(read):
    assert read({"a.txt": "0 0 10 5 0 10 3 5 arrow"}).shapes.flatten().tolist() == [0, 0, 10, 5, 0, 10, 3, 5]


@pytest.mark.parametrize("box", ["10 10 50 30", "10 10 50 10 50 30 10 30"])
def test_dota_task2_is_evaluated_against_bounding_boxes(box, write_files, run_command):
    write_files({"l/P1.txt": "30 10 50 20 30 30 10 20 plane 0", "d/Task2_plane.txt": f"P1 0.9 {box}"})
    assert run_command("eval l d")["ap"] == pytest.approx(1)


@pytest.mark.parametrize(
    "file_name", ["comp4_det_test_potted_plant.txt", "comp3_1f-2_det_val_potted_plant.txt", "potted_plant.txt"]
)
def test_voc_results_and_labels_are_both_zero_based(file_name, write_files, run_command):
    files = {"Annotations/001.xml": format_xml("potted_plant"), "Annotations/002.xml": format_xml()}
    write_files(files | {f"d/{file_name}": "001 0.9 5 6 45 14", "ImageSets/Main/test.txt": "001\n"})
    assert (
        read_annotations("d").shapes.tolist()
        == read_annotations("Annotations/001.xml").shapes.tolist()
        == [[4, 5, 44, 13]]
    )
    assert run_command("eval ImageSets/Main/test.txt d")["ap"] == pytest.approx(1)
    assert run_command("eval Annotations d")["ap"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    "box",
    [
        f"{BNDBOX}<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
        f"<robndbox><cx>25</cx><cy>10</cy><w>40</w><h>8</h><angle>{math.pi / 2}</angle></robndbox>",
    ],
    ids=["CVAT", "roLabelImg"],
)
def test_voc_rotation_is_read(box, read):
    np.testing.assert_allclose(read({"a.xml": format_xml(box=box)}).shapes, [[24, 9, 40, 8, math.pi / 2]])


@pytest.mark.parametrize("encoding", ["GB2312", "Shift_JIS", "UTF-16", "UTF-8"])
def test_xml_is_decoded_as_declared(encoding, read):
    text = f'<?xml version="1.0" encoding="{encoding}"?>{format_xml("山")}'
    assert read({"a.xml": text.encode(encoding)}).classes.shape_ids == ["山"]


def test_kitti_gives_2d_or_3d_boxes(read):
    annotations = read({"000001.txt": f"{KITTI_CAR}\n{KITTI_DONT_CARE}"})
    assert (annotations.shapes[0].tolist(), annotations.attributes["iscrowd"].tolist()) == (
        [587, 173, 614, 200],
        [0, 1],
    )
    boxes = read_annotations("d", fmt="box3d").shapes
    # With rotation_y = 0, the length lies along the camera's x, which is our -y.
    assert ioukit.iou(boxes, [[46, 0.6, -0.95, 1.6, 4, 1.5, 0]], fmt="box3d").tolist() == [pytest.approx(1)]


def test_icdar_transcriptions_and_unscored_detections(write_files, run_command):
    first, second = "0,0,10,0,10,10,0,10", "20,0,40,0,40,10,20,10"
    write_files({"gt/gt_img_1.txt": f"\ufeff{first},1,000\r\n{second},###", "gt/gt_img_2.txt": f"{first},,"})
    write_files({"res/res_img_1.txt": f"22,2,26,2,26,6,22,6\n{first}", "res/res_img_2.txt": first})
    report = run_command("eval gt res")
    assert (report["ap"], report["objects"], report["classes"][0]["name"]) == (pytest.approx(1), 2, "text")
    assert "no score" in report["notes"][0]


@pytest.mark.parametrize(
    ("text", "fmt"),
    [
        ("Class,Conf,xc,yc,Width,Height\n3,.9,.5,.5,.2,.4", "cxcywh"),
        ("score label xmin xmax ymin ymax\n.9 3 4 6 3 7", "xyxy"),
    ],
)
def test_header_names_the_columns(text, fmt, read):
    annotations = read({"a.txt": text}, has_scores=True)
    expected = [0.5, 0.5, 0.2, 0.4] if fmt == "cxcywh" else [4, 3, 6, 7]
    assert (annotations.fmt, annotations.shapes.tolist(), annotations.classes.shape_ids) == (fmt, [expected], [3])


def test_detections_are_found_in_a_labels_subdirectory(read):
    annotations = read({"labels/a.txt": "0 .5 .5 .2 .2 .9", "classes.txt": "cat", "a.jpg": None}, has_scores=True)
    assert (annotations.classes.list_shape_names(), annotations.attributes["scores"].tolist()) == (["cat"], [0.9])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "np.float64(0.0) " + "np.float64(0.5) " * 4}, r"a\.txt, line 1"),
        ({"a.txt": "class=0 cx=0.5 cy=0.5 w=0.2 h=0.2"}, r"a\.txt, line 1"),
        ({"000027.txt": "14 0.4 162 96 351 341"}, "line 1: expected YOLO's"),
        ({"a.txt": "#N/A .5 .5 .2 .2"}, r"a\.txt, line 1"),
        ({"a.txt": "0 .5 .4 .6 .5 .7 .6 .4 .6 .3 .5"}, "both polygons and boxes with keypoints.*kpt_shape"),
        ({"a.txt": KITTI_CAR + " 0.5 7"}, "line 1: expected KITTI's"),
        ({"train/a.txt": "", "val/a.txt": ""}, "several subdirectories"),
        ({"a.txt": "0 .5 .5 .2 .2", "b.xml": format_xml()}, "XML files such as 'b.xml', and text files"),
        ({"a.txt": "", "a.TXT": ""}, "differ only in letter case"),
        ({"a.xml": '<!DOCTYPE a [<!ENTITY e "x">]>' + format_xml("cat&e;")}, "entities are not expanded"),
        ({"a.xml": "<a>" * 1000}, "depth"),
        ({"a.txt": "", "data.yaml": "names: [[a], b]"}, "must be a list of names"),
        ({"a.txt": "", "data.yaml": "names: " + "[" * 10**4}, "is not YAML"),
    ],
)
def test_invalid_or_ambiguous_files_raise(files, message, read):
    with pytest.raises(ValueError, match=message):
        read(files)


def test_deeply_nested_json_raises(read):
    with pytest.raises(ValueError, match="nested too deeply"):
        read({"a.json": '{"info": ' + "[" * 10**6}, "d/a.json")


@pytest.mark.parametrize("name", ["a.json", "a.txt", "a.xml", "a.yaml"])
def test_oversized_file_raises(name, write_files):
    write_files({name: ""})
    os.truncate(name, 2**35)  # sparse
    with pytest.raises(ValueError, match="the limit for such a file"):
        read_annotations(name)


@pytest.mark.parametrize(
    "text",
    [
        "xmin,xmax,ymin,ymax,gt_xmin,gt_xmax,gt_ymin,gt_ymax\n0,4,1,2,1,4,1,5",
        ",image,GT x1,GT y1,GT x2,GT y2,pred_x1,pred_y1,pred_x2,pred_y2,score\n0,a.jpg,1,1,4,5,0,1,4,2,",
        "x1,x1.1,y1,y1.1,x2,x2.1,y2,y2.1\n0,1,1,1,4,4,2,5",
        "# left right top bottom left right top bottom\n0 4 1 2 1 4 1 5",
        "pred_bbox_x0,pred_bbox_x1,pred_bbox_y0,pred_bbox_y1,gt_x0,gt_x1,gt_y0,gt_y1\n0,4,1,2,1,4,1,5",
        "xmin_x,xmax_x,ymin_x,ymax_x,xmin_y,xmax_y,ymin_y,ymax_y\n0,4,1,2,1,4,1,5",
        "gt_a,gt_b,gt_c,gt_d,pred_a,pred_b,pred_c,pred_d\n1,1,4,5,0,1,4,2",
        "gt_0,gt_1,gt_2,gt_3,pred_0,pred_1,pred_2,pred_3\n1,1,4,5,0,1,4,2",
        "gt,gt,gt,gt,pred,pred,pred,pred\nx1,y1,x2,y2,x1,y1,x2,y2\n1,1,4,5,0,1,4,2",
        ",,0,1,4,2,1,1,4,5,,",
    ],
)
def test_pairs_are_read_by_column_name(text, write_files):
    write_files({"p.csv": text})
    assert [x.tolist() for x in read_pairs("p.csv", "xyxy")] == [[[0, 1, 4, 2]], [[1, 1, 4, 5]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x1,y1,x2,y2,a,b,c,d,score\n0,,4,2,1,1,4,5,0.9", "line 2: column 2 is empty"),
        ("x1,y1,x2,y2,a,b,c,d,score\n,1,4,2,1,1,4,5,0.9", "line 2: column 1 is empty"),
        ("xmin,xmax,ymin,ymax,a,b,c,d\n0,4,1,2,1,4,1,5", "only one shape's columns"),
        ("cx,cy,w,h,cx,cy,w,h\n0,4,1,2,1,4,1,5", "--fmt xyxy contradicts"),
        ("x,y,w,h,x,y,w,h\n0,4,1,2,1,4,1,5", "--fmt xyxy contradicts"),
    ],
)
def test_ambiguous_pairs_raise(text, message, write_files):
    write_files({"p.csv": text})
    with pytest.raises(ValueError, match=message):
        read_pairs("p.csv", "xyxy")


def test_rotated_labels_need_an_option_against_axis_aligned_detections(write_files, run_command):
    result = {"image_id": "a", "category_id": "ship", "score": 1, "bbox": [10, 10, 40, 20]}
    write_files({"l/a.txt": "30 10 50 20 30 30 10 20 ship 0", "d.json": [result]})
    with pytest.raises(SystemExit, match=r"they must match.*--bounding-boxes"):
        run_command("eval l d.json")
    assert run_command("eval l d.json --bounding-boxes")["ap"] == pytest.approx(1)


def test_darknet_export_is_read_without_its_list_of_images(read):
    files = {"train.txt": "data/obj_train_data/a.jpg", "obj.names": "cat", "obj_train_data/a.txt": "0 .5 .5 .2 .2"}
    annotations = read(files | {"obj_train_data/b.txt": "no objects here"})
    assert (annotations.classes.list_shape_names(), annotations.notes) == (
        ["cat"],
        ["Files with text but no objects: 1."],
    )


def test_icdar_rectangles_become_quadrilaterals(read):
    assert read({"gt_img_1.txt": '1, 2, 30, 40, "5 6 7 8"'}).shapes.flatten().tolist() == [1, 2, 30, 2, 30, 40, 1, 40]


@pytest.mark.parametrize(
    "other_keys", [{}, {"note": "},{" * 500}, {"parts": [{}] * 300}], ids=["plain", "string", "nested"]
)
@pytest.mark.parametrize("indent", [None, 1])
def test_long_result_list_is_read_whole(other_keys, indent, read):
    entries = [
        {"image_id": i, "category_id": 0, "bbox": [i, 0.5, 1, 2], "score": i / 8} | other_keys for i in range(3000)
    ]
    entries[1500]["area"] = 7
    annotations = read({"a.json": json.dumps(entries, indent=indent)}, "d/a.json", has_scores=True)
    assert annotations.shapes.tolist() == [entry["bbox"] for entry in entries]
    assert annotations.images.shape_ids == (annotations.attributes["scores"] * 8).tolist() == list(range(3000))
    assert np.flatnonzero(annotations.attributes["area"] == 7).tolist() == [1500]


def test_missing_rotation_value_raises(read):
    with pytest.raises(ValueError, match='needs degrees as "rotation"; got null'):
        read({"a.json": [{"bbox": [1, 2, 3, 4], "attributes": {"rotation": math.nan}}]}, "d/a.json")


def test_detections_have_keypoints_if_the_labels_do(write_files, run_command):
    write_files({"l/a.txt": "0 .5 .5 .2 .2 .45 .45 2 .5 .5 1", "d/a.txt": "0 .5 .5 .2 .2 .9 .9 .01 .5 .5 .8 0.9"})
    assert run_command("eval l d")["ap"] == pytest.approx(1)


def test_pose_detections_without_scores_raise(write_files, run_command):
    write_files({"l/a.txt": "0 .5 .5 .2 .2 .45 .45 2 .5 .5 1 0 0 0", "d/a.txt": "0 .5 .5 .2 .2" + " .5 .5 .8" * 3})
    with pytest.raises(SystemExit, match="save_conf"):
        run_command("eval l d")


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("l", {"l/a.txt": "0 .5 .5 .2 .4", "d/a.txt": "0 .5 .5 .2 .4 90"}),
        ("l", {"l/gt_100.txt": '5 6 40 30 "Exit"', "d/res_100.txt": "5,6,40,30"}),
        (
            "ImageSets/val.txt",
            {"ImageSets/val.txt": "1", "training/label_2/1.txt": KITTI_CAR, "d/1.txt": f"{KITTI_CAR} 1"},
        ),
    ],
    ids=["score in percent", "ICDAR 2013", "KITTI without images"],
)
def test_perfect_detections_give_ap_1(path, files, write_files, run_command):
    write_files(files)
    assert run_command(f"eval {path} d")["ap"] == pytest.approx(1)


@pytest.mark.parametrize("ids", [[7, 0, 7], [-3, 10**9], [2**53 + 1, 2**53], [2**70, 1], [1, "a"]])
def test_results_keep_their_exact_ids(ids, read):
    results = [{"score": 0.5, "bbox": [1, 2, 3, 4], "category_id": id_, "image_id": id_} for id_ in ids]
    annotations = read({"a.json": results}, "d/a.json")
    assert repr(annotations.images.shape_ids) == repr(annotations.classes.shape_ids) == repr(ids)
    assert (annotations.shapes[-1].tolist(), annotations.attributes["scores"][-1]) == ([1, 2, 3, 4], 0.5)
