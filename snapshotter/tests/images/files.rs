use std::fs;
use std::process::Command;

use serde_json::json;

use crate::images::{Image, Tar, digest, run, skopeo_copy};
use crate::{Bench, sample};

#[tokio::test]
async fn layouts_and_docker_archives_are_read() {
    let mut bench = Bench::new();
    let (image, dir) = (sample("file"), bench.folder.path().display().to_string());
    let layout = image.write(&bench.path("layout"));
    skopeo_copy(&layout, &format!("oci-archive:{dir}/layout.tar"), &[]);
    skopeo_copy(&layout, &format!("docker-archive:{dir}/old.tar:app:v1"), &[]);
    // Since version 25, Docker saves a layout with its own manifest added.
    let name = |blob: &[u8]| format!("blobs/{}", digest(blob).replace(':', "/"));
    let layers: Vec<_> = image.layers.iter().map(|layer| name(layer)).collect();
    let saved = json!([{"Config": name(image.config.to_string().as_bytes()), "Layers": layers}]);
    fs::write(bench.path("layout/manifest.json"), saved.to_string()).unwrap();
    run(Command::new("tar").current_dir(&dir).args(["-czf", "new.tgz", "-C", "layout", "."]));
    for source in [
        layout,
        format!("oci:{dir}/layout.tar"),
        format!("docker-archive:{dir}/old.tar:app:v1"),
        format!("docker-archive:{dir}/new.tgz"),
    ] {
        let before = bench.count("layers");
        bench.options.team = source.clone();
        bench.pull(&source, "file").await;
        assert_eq!(bench.count("layers"), before + 2);
    }
    bench.refuse(&format!("oci:{dir}/layout:v2"), "only [latest]").await;
    bench.refuse(&format!("oci:{dir}/absent"), "No such file").await;
    bench.refuse(&format!("oci:{dir}/layout/index.json"), "not a whole tar").await;
}

#[tokio::test]
async fn unknown_entries_of_an_index_and_skippable_frames_are_passed_over() {
    let (bench, mut image) = (Bench::new(), sample("odd"));
    let skippable = [0x50, 0x2a, 0x4d, 0x18, 0, 0, 0, 0];
    image.layers[1] = [&skippable[..], &zstd::encode_all(&*image.layers[1], 1).unwrap()].concat();
    image.write(&bench.path("a"));
    let path = bench.path("a/index.json");
    let index: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let mut entries = [(); 3].map(|()| index["manifests"][0].clone());
    entries[0]["mediaType"] = "application/xml".into();
    entries[1]["digest"] = format!("sha512:{}", "0".repeat(128)).into();
    fs::write(path, json!({"manifests": entries}).to_string()).unwrap();
    bench.pull(&format!("oci:{}", bench.path("a").display()), "odd").await;
}

#[tokio::test]
async fn one_bad_layer_fails_the_whole_pull() {
    let bench = Bench::new();
    let climbing = Image::new([Tar::busybox(), Tar::new().file("../a", "")], json!({}));
    bench.refuse(&climbing.write(&bench.path("a")), "layer 2 of 2: cannot unpack \"../a\"").await;
    let mut lying = sample("lie");
    lying.config["rootfs"]["diff_ids"][1] = digest(b"another").into();
    bench.refuse(&lying.write(&bench.path("b")), "not the layer that the config names").await;
}
