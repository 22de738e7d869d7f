//! Tables of file names and labels beside images.

use shardwise_data::Result;
use shardwise_data::images::Dataset;

use crate::support::*;

fn open(images: &[&str], tables: &[(&str, &str)], name: &str) -> Result<Dataset> {
    let folder = tree(images);
    tables.iter().for_each(|(name, text)| write(folder.path().join(name), text));
    Dataset::open(folder.path().join(name), 0)
}

const IMAGES: [&str; 3] = ["images/001.jpg", "images/002.jpg", "images/003.jpg"];
const LABELLED: &str = "images/001.jpg=ant images/002.jpg=bee images/003.jpg=ant |";

#[test]
fn a_table_gives_the_same_labels_however_it_is_saved() {
    for text in [
        "image,label\n001.jpg,ant\n002.jpg,bee\n003.jpg,ant\n",
        "\u{feff}Class;File name\r\nant;003.jpg\r\nbee;002.JPG\r\n\r\nant;001.jpg\r\n",
        "Insects of May,,\n,,\nid,width,Label\n001,5,ant\n002,6,bee\n003,6,ant\n",
        ",id,kind\n1,3,ant\n2,1,ant\n3,2,bee\n",
        "001.jpg\tant\n002.jpg\tbee\n003.jpg\tant\n",
        "./images/001.jpg ant\nimages\\002.jpg bee\n/home/ann/images/003.jpg ant\n",
        "\"file\",\"label\"\n\"1\",\"002.jpg\",\"bee\"\n\"2\",\"001.jpg\",\"ant\"\n\"3\",\"003.jpg\",\"ant\"\n",
        "filename, ant, bee\n001.jpg, 1, 0\n002.jpg, 0, 1\n003.jpg, 1, 0\n",
        "image,label\n001.jpg,ant\n002.jpg,bee\n003.jpg,ant\n001.jpg,ant\n",
    ] {
        for name in ["", "insects.csv"] {
            let data = open(&IMAGES, &[("insects.csv", text)], name);
            let data = data.unwrap_or_else(|error| panic!("{text}: {error}"));
            assert_eq!(parts(&data), LABELLED, "{text}");
            assert!(data.skipped().is_empty(), "{text}: {:?}", data.skipped());
        }
    }
}

#[test]
fn parts_that_reuse_names_keep_their_own_labels() {
    let images =
        ["train_images/1.jpg", "train_images/2.jpg", "test_images/1.jpg", "test_images/3.jpg"];
    let train = ("train.csv", "image,label\n1.jpg,a\n2.jpg,b\n3.jpg,a\n");
    let answers = ("sample_submission.csv", "image,label\n1.jpg,a\n3.jpg,b\n");
    let data = open(&images, &[train, answers], "").unwrap();
    assert_eq!(parts(&data), "train_images/1.jpg=a train_images/2.jpg=b |");
    let [missing, unlabelled] = data.skipped() else { panic!("{:?}", data.skipped()) };
    assert!(
        missing.reason.contains("line 4 names `3.jpg`") && unlabelled.path.ends_with("test_images")
    );

    let data = open(&images, &[train, ("test.csv", "image,label\n1.jpg,b\n")], "").unwrap();
    assert_eq!(parts(&data), "train_images/1.jpg=a train_images/2.jpg=b | test_images/1.jpg=b");
}

#[test]
fn a_table_in_a_parts_folder_labels_that_part() {
    let images = ["train/images/1.jpg", "train/images/2.jpg", "valid/images/1.jpg"];
    let train = ("train/labels.csv", "1.jpg,a\n2.jpg,b\n");
    for name in ["valid/labels.csv", "val.csv"] {
        let data = open(&images, &[train, (name, "1.jpg,b\n2.jpg,a\n")], "").unwrap();
        assert_eq!(
            parts(&data),
            "train/images/1.jpg=a train/images/2.jpg=b | valid/images/1.jpg=b"
        );
    }
}

#[test]
fn labels_that_look_alike_stay_apart_with_a_note() {
    let data = open(&IMAGES, &[("a.csv", "file,label\n001.jpg,ant\n002.jpg,Ant\n")], "").unwrap();
    assert!(data.notes().iter().any(|it| it.contains("`Ant` and `ant`")), "{:?}", data.notes());
}

#[test]
fn tables_and_their_columns_mark_the_validation_part() {
    let all = ("labels.csv", "file,label\n001.jpg,ant\n002.jpg,bee\n003.jpg,ant\n");
    for tables in [
        &[all, ("val.txt", "003.jpg\n")][..],
        &[("train.csv", all.1), ("meta/dev.csv", "file,label\n003.jpg,ant\n")],
        &[(
            "all.csv",
            "file,split,kind\n001.jpg,train,ant\n002.jpg,train,bee\n003.jpg,Valid,ant\n",
        )],
        &[(
            "all.csv",
            "path,label,is_valid\n001.jpg,ant,False\n002.jpg,bee,False\n003.jpg,ant,True\n",
        )],
    ] {
        let expected = "images/001.jpg=ant images/002.jpg=bee | images/003.jpg=ant";
        assert_eq!(parts(&open(&IMAGES, tables, "").unwrap()), expected, "{tables:?}");
    }
    let data = open(&["a/1.jpg", "a/2.jpg", "b/1.jpg"], &[("meta/test.txt", "a/2\n")], "").unwrap();
    assert_eq!(parts(&data), "a/1.jpg=a b/1.jpg=b | a/2.jpg=a");

    let images = ["train/a/1.jpg", "train/b/2.jpg", "val/images/3.jpg"];
    let data = open(&images, &[("val/val_annotations.txt", "3.jpg\tb\t0\t7\n")], "").unwrap();
    assert_eq!(parts(&data), "train/a/1.jpg=a train/b/2.jpg=b | val/images/3.jpg=b");
}

#[test]
fn one_label_for_all_test_images_is_a_placeholder() {
    let names: Vec<_> = (0..10).map(|number| format!("test/{number}.jpg")).collect();
    let rows: String = names.iter().flat_map(|name| [name, ",a\n"]).collect();
    let images =
        Vec::from_iter(names.iter().map(String::as_str).chain(["train/a/x.jpg", "train/b/y.jpg"]));
    assert!(open(&images, &[("test.csv", &rows)], "").unwrap().is_held_out());
}

#[test]
fn labels_overrule_folders_and_other_tables_do_not() {
    let images = ["may/1.jpg", "may/2.jpg", "june/3.jpg", "june/4.jpg"];
    let classes = |name, header: &str| {
        let text = format!("{header}\n1.jpg,a\n2.jpg,b\n3.jpg,a\n4.jpg,b\n");
        open(&images, &[(name, &text)], "").unwrap().classes().join(" ")
    };
    assert_eq!(classes("metadata.csv", "file_name,label"), "a b");
    assert_eq!(classes("labels.csv", "file,kind"), "a b");
    assert_eq!(classes("credits.csv", "file,photographer"), "june may");
    assert_eq!(classes("predictions.csv", "file,label"), "june may");
    let history = ("history.csv", "epoch,class\n1,a\n2,b\n3,a\n4,b\n");
    assert_eq!(open(&images, &[history], "").unwrap().classes(), ["june", "may"]);

    let more = [&images[..], &["june/5.jpg"]].concat();
    let few = ("labels.csv", "file,label\n1.jpg,a\n2.jpg,b\n");
    assert_names(open(&more, &[few], ""), &["labels.csv", "only 2 of 5"]);
    assert_eq!(parts(&open(&more, &[few], "labels.csv").unwrap()), "may/1.jpg=a may/2.jpg=b |");
}

#[test]
fn a_named_table_may_lie_in_a_folder_of_its_own() {
    let table = ("meta/all.csv", "file,label\n../images/001.jpg,a\n../images/002.jpg,b\n");
    let data = open(&IMAGES, &[table], table.0).unwrap();
    assert_eq!(parts(&data), "../images/001.jpg=a ../images/002.jpg=b |");
}

#[test]
fn gaps_are_no_class() {
    let data =
        open(&IMAGES, &[("a.csv", "id,y\n001.jpg,1.0\n002.jpg,NA\n003.jpg,0\n")], "").unwrap();
    assert_eq!(parts(&data), "images/001.jpg=1 images/003.jpg=0 |");
    assert!(matches!(data.skipped(), [gap] if gap.path.ends_with("002.jpg")));
}

#[test]
fn a_table_that_gives_no_clear_labels_is_named_with_the_cause() {
    for (text, cause) in [
        ("file,label\n001.jpg,a\n001.jpg,b\n", "`b` in line 3, but `a` in line 2"),
        ("file,label\n001.jpg,1\n002.jpg,0.5\n", "line 3 is 0.5"),
        ("file,age,sex\n001.jpg,3,f\n002.jpg,3,m\n003.jpg,4,m\n", "`age`, `sex`"),
    ] {
        assert_names(open(&IMAGES, &[("a.csv", text)], ""), &["a.csv", cause]);
    }
    let twice = open(&["a/1.jpg", "b/1.jpg"], &[("labels.csv", "1.jpg,x\n")], "");
    assert_names(twice, &["labels.csv", "line 1 could be a/1.jpg or b/1.jpg"]);
    assert_names(open(&IMAGES, &[("a.csv", "x,y\n1,2\n")], "a.csv"), &["a.csv", "linear or mlp"]);
}

#[test]
fn numbers_of_classes_and_of_epochs_name_no_images() {
    let images = ["cat/0.jpg", "cat/1.jpg", "cat/2.jpg", "dog/2.jpg", "dog/3.jpg"];
    let plain = parts(&open(&images, &[], "").unwrap());
    for table in [
        ("labels.txt", "0 cat\n1 dog\n"),
        ("classes.csv", "id,name\n0,cat\n1,dog\n"),
        ("training_log.csv", "epoch,loss\n0,0.5\n1,0.4\n2,0.4\n"),
        ("val_log.csv", "epoch,loss\n0,0.5\n1,0.4\n3,0.4\n"),
    ] {
        let data = open(&images, &[table], "").unwrap_or_else(|error| panic!("{error}"));
        assert!(data.is_held_out() && data.notes().is_empty(), "{table:?}");
        assert_eq!(parts(&data), plain);
    }
    let numbered = ("labels.csv", "index,label\n1,ant\n2,bee\n3,ant\n");
    assert_eq!(parts(&open(&IMAGES, &[numbered], "").unwrap()), LABELLED);
}

#[test]
fn the_note_names_the_table_with_the_most_labels() {
    let few = ("a.csv", "file,label\n001.jpg,ant\n");
    let most = ("b.csv", "file,label\n002.jpg,bee\n003.jpg,ant\n");
    assert!(open(&IMAGES, &[few, most], "").unwrap().notes()[0].ends_with("b.csv"));
}
