//! Pictures, from files, scripts, MCP servers and an embedding program's tools.

use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use errand::{Call, Tool, ToolResult};
use errand_fixtures::{Suite, Target, cache_dir, scratch_dir};
use image::codecs::gif::GifEncoder;
use image::{Frame, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use serde_json::{Map, Value, json};

use super::{no_sdk, through_the_sdk, with_the_sdk};
use crate::harness::{Place, assert_has, bare, capable, on, spine, text};

const RED: Rgb<u8> = Rgb([255, 0, 0]);
const BLUE: Rgb<u8> = Rgb([0, 0, 255]);

pub fn add(suite: &mut Suite) {
    with_the_sdk(suite, "pictures::a_client_gets_image_blocks", a_client_gets_image_blocks);
    on!(suite, &[capable(), bare(), &[Target::Busybox]].concat(), each_format_is_read);
    on!(suite, &[capable(), bare()].concat(), a_script_shows_pictures);
    on!(
        suite,
        spine(),
        a_strict_script_shows_the_projects_picture,
        an_embedders_tool_shows_pictures
    );
    on!(
        suite,
        &[Target::Local],
        pictures_are_made_to_fit,
        a_transparent_picture_gets_a_background,
        broken_and_huge_pictures_are_refused
    );
    for &target in capable() {
        let absent = !cache_dir().join("matplotlib-for-images.recipe").exists();
        let missing = absent.then(|| "matplotlib: run scripts/test --all".into());
        let name = format!("model::pictures::matplotlib_shows_its_charts::{}", target.name());
        suite.test_if(target.missing().or(missing).or_else(no_sdk), &name, move || {
            matplotlib_shows_its_charts(target)
        });
    }
    for &target in spine() {
        let name = format!("model::pictures::a_servers_picture_is_passed_on::{}", target.name());
        suite.test_if(target.missing().or_else(no_sdk), &name, move || {
            a_servers_picture_is_passed_on(target)
        });
    }
}

fn encoded(picture: &RgbImage, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    picture.write_to(&mut bytes, format).expect("it encodes");
    bytes.into_inner()
}

pub fn png(width: u32, height: u32) -> Vec<u8> {
    encoded(&RgbImage::from_pixel(width, height, RED), ImageFormat::Png)
}

fn decoded(bytes: &[u8]) -> RgbImage {
    image::load_from_memory(bytes).expect("a valid picture").into_rgb8()
}

fn of_block(block: &Value) -> Vec<u8> {
    assert_eq!((&block["type"], &block["mimeType"]), (&json!("image"), &json!("image/png")));
    BASE64_STANDARD.decode(text(&block["data"])).expect("base64")
}

async fn read(place: &Place, bytes: &[u8]) -> ToolResult {
    place.raw("cat >picture", bytes).await;
    place.call("read_file", json!({"path": "picture"})).await
}

async fn a_client_gets_image_blocks(target: Target) {
    let (place, picture) = (Place::new(target).await, png(64, 48));
    place.raw("cat >a.png", &picture).await;
    let calls = json!([["read_file", {"path": "a.png"}], ["execute_code", {"code": "show_image('a.png')"}]]);
    for flags in [&[][..], &["--compact"]] {
        let seen = through_the_sdk(&place, flags, &calls).await;
        for result in [&seen["results"][0], &seen["results"][1]] {
            assert_eq!(of_block(&result["content"][1]), picture);
            // Codex would show the model that, and not the picture.
            assert!(result["structuredContent"].is_null(), "{result}");
            let rest = result["content"][0].to_string();
            assert!(!rest.contains("iVBOR") && result["isError"] == false, "{result}");
        }
    }
}

async fn each_format_is_read(target: Target) {
    let place = Place::new(target).await;
    for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::Gif, ImageFormat::WebP] {
        let file = encoded(&RgbImage::from_pixel(30, 20, RED), format);
        let result = read(&place, &file).await;
        let [image] = result.images() else { panic!("{result}") };
        assert_eq!((image.data(), image.media_type()), (&file[..], format.to_mime_type()));
        assert_has(&result["hint"], "30x20");
    }
    assert_eq!(read(&place, b"GIF89a is a format").await["content"], "1|GIF89a is a format");
}

async fn pictures_are_made_to_fit(target: Target) {
    let place = Place::new(target).await;
    let result = read(&place, &png(3136, 1000)).await;
    assert_has(&result["hint"], "1568x500, scaled down from 3136x1000");
    assert_eq!(decoded(result.images()[0].data()), RgbImage::from_pixel(1568, 500, RED));
    assert_eq!(
        decoded(read(&place, &png(1, 9000)).await.images()[0].data()).dimensions(),
        (1, 1568)
    );

    let mut seed = 1_u32;
    let noise = RgbImage::from_fn(1100, 1100, |_, _| {
        seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let [red, green, blue, _] = seed.to_be_bytes();
        Rgb([red, green, blue])
    });
    let result = read(&place, &encoded(&noise, ImageFormat::Png)).await;
    assert!(
        result.images()[0].data().len() <= 750_000
            && decoded(result.images()[0].data()).width() > 400
    );

    let mut film = Vec::new();
    let frames = [[255, 0, 0, 255], [0, 0, 255, 255]]
        .map(|it| Frame::new(RgbaImage::from_pixel(8, 8, Rgba(it))));
    GifEncoder::new(&mut film).encode_frames(frames).expect("it encodes");
    let result = read(&place, &film).await;
    assert_has(&result["hint"], "first frame");
    assert_eq!(decoded(result.images()[0].data())[(0, 0)], RED);

    // EXIF's orientation 6 is a quarter turn.
    let mut photo = encoded(&RgbImage::from_pixel(40, 20, RED), ImageFormat::Jpeg);
    let exif =
        b"\xff\xe1\0\x22Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    photo.splice(2..2, *exif);
    assert_eq!(decoded(read(&place, &photo).await.images()[0].data()).dimensions(), (20, 40));
}

async fn broken_and_huge_pictures_are_refused(target: Target) {
    let place = Place::with(target, &[("web.max_bytes", json!(50_000))]).await;
    let shaded = RgbImage::from_fn(200, 200, |x, y| Rgb([x as u8, y as u8, 0]));
    let (whole, photo) = (png(200, 200), encoded(&shaded, ImageFormat::Jpeg));
    let mut bomb = encoded(&RgbImage::new(1, 1), ImageFormat::Gif);
    bomb[6..10].fill(0xff);
    for (file, why) in [
        (&whole[..whole.len() / 2], "malformed"),
        (&photo[..photo.len() / 2], "cut short"),
        (&bomb, "65535x65535 pixels"),
        (&[&whole[..], &[0; 50_000]].concat(), "web.max_bytes"),
    ] {
        let result = read(&place, file).await;
        assert_has(&result["error"], why);
        assert!(result["error_kind"] == "binary_file" && result.images().is_empty(), "{result}");
    }
}

async fn a_script_shows_pictures(target: Target) {
    let place = Place::with(target, &[("code_execution.max_tool_calls", json!(1))]).await;
    let (first, second) = (png(5, 5), png(6, 6));
    place.raw("cat >a.png", &first).await;
    place.raw("cat >b.png", &second).await;
    let code = "from hermes_tools import read_file, show_image
print(read_file('a.png')['error_kind'], show_image(b'junk')['error_kind'])
show_image('a.png')
for _ in range(11): show_image(open('b.png', 'rb').read())
1 / 0";
    let result = place.call("execute_code", json!({"code": code})).await;
    assert!(
        text(&result["output"]).starts_with("binary_file invalid_argument\n\n--- stderr"),
        "{result}"
    );
    let shown: Vec<_> = result.images().iter().map(|image| image.data()).collect();
    assert_eq!(shown, [&[&first[..]][..], &[&second[..]; 9]].concat());
    assert_eq!(result["images_shown"], 10);
    assert_has(&result["notice"], "not a PNG");
    assert_has(&result["notice"], "Only the first 10");
    let text_file = json!({"code": "open('t', 'w').write('text'); show_image('t')"});
    assert_has(&place.call("execute_code", text_file).await["error"], "OSError: cannot show t");
    let missing = place.call("execute_code", json!({"code": "show_image('none.png')"})).await;
    assert_has(&missing["error"], "FileNotFoundError: cannot show none.png");
}

async fn a_strict_script_shows_the_projects_picture(target: Target) {
    let settings =
        [("code_execution.mode", json!("strict")), ("code_execution.persistent", json!(true))];
    let place = Place::with(target, &settings).await;
    place.raw("cat >a.png", &png(5, 5)).await;
    for (code, count) in [("show_image('a.png')", 1), ("pass", 0)] {
        assert_eq!(place.ok("execute_code", json!({"code": code})).await.images().len(), count);
    }
}

async fn an_embedders_tool_shows_pictures(target: Target) {
    let draw = Tool::new("draw", "Draws.", |_: Map<String, Value>, call: Call| async move {
        call.show_image(&png(7, 7)).await.map(|()| "drawn")
    });
    let place = Place::built(target.config().await, &[], |builder| builder.tool(draw)).await;
    let script = json!({"code": "import hermes_tools; print(hermes_tools.draw())"});
    let (direct, script) =
        (place.ok("draw", json!({})).await, place.ok("execute_code", script).await);
    assert_eq!(script["output"], "{'result': 'drawn'}\n");
    assert_eq!((direct.images()[0].data(), direct.images()), (&png(7, 7)[..], script.images()));
}

async fn a_servers_picture_is_passed_on(target: Target) {
    let file = scratch_dir(&format!("camera-{}", target.name())).join("a.png");
    std::fs::write(&file, png(9, 9)).expect("a file");
    let python = cache_dir().join("mcp-client/bin/python");
    let servers =
        json!({"camera": {"command": python, "args": ["-c", include_str!("camera.py"), file]}});
    let settings = [("mcp_servers", servers), ("code_execution.mcp_tools", json!(["camera.*"]))];
    let code = "from hermes_tools import camera\nshow_image(camera.snap()['attachments'][0])";
    let result =
        Place::with(target, &settings).await.ok("execute_code", json!({"code": code})).await;
    assert_eq!(result.images()[0].data(), png(9, 9));
}

async fn matplotlib_shows_its_charts(target: Target) {
    let library = cache_dir().join("matplotlib-for-images");
    let mut settings = match target {
        Target::Local => {
            vec![("code_execution.python", json!(cache_dir().join("matplotlib/bin/python")))]
        }
        Target::Docker => vec![
            ("terminal.docker_network", json!(false)),
            ("terminal.docker_volumes", json!([format!("{}:/opt/library:ro", library.display())])),
            ("terminal.docker_env", json!({"PYTHONPATH": "/opt/library"})),
            ("terminal.sandbox", json!(errand_fixtures::sandbox_name("charts"))),
            ("terminal.lifetime_seconds", json!(10)),
        ],
        _ => Vec::new(),
    };
    if target == Target::Docker {
        settings.push(("terminal.cwd", json!("/workspace")));
    }
    let place = Place::with(target, &settings).await;
    if settings.is_empty() {
        place.upload(library.join("."), ".").await.expect("the library is copied");
    }
    let own_backend = "import matplotlib; matplotlib.use('Agg')
import matplotlib.pyplot as plt
figure, axes = plt.subplots(); axes.bar([1], [1], color='#ff0000'); figure.show()";
    let calls = json!([
        ["execute_code", {"code": include_str!("chart.py")}],
        ["read_file", {"path": "after.png"}],
        ["execute_code", {"code": own_backend}],
        ["terminal", {"command": "rm -rf ./*; ls /sys/class/net"}],
    ]);
    let seen = through_the_sdk(&place, &["--compact"], &calls).await;
    let colours = |result: usize| -> Vec<_> {
        let blocks = seen["results"][result]["content"].as_array().expect("blocks");
        let charts = blocks[1..].iter().map(|block| decoded(&of_block(block)));
        charts
            .map(|chart| {
                [RED, BLUE].map(|it| chart.pixels().filter(|pixel| **pixel == it).count() > 1000)
            })
            .collect()
    };
    assert_has(&seen["results"][0]["content"][0]["text"], "drawn");
    assert_eq!(colours(0), [[true, false], [true, false], [false, true]]);
    assert_eq!([colours(1), colours(2)], [[[true, false]]; 2]);
    if target == Target::Docker {
        assert!(!text(&seen["results"][3]["content"][0]["text"]).contains("eth"));
    }
}

async fn a_transparent_picture_gets_a_background(target: Target) {
    let place = Place::new(target).await;
    for (mark, background) in [(0, 255), (255, 96)] {
        let mut picture = RgbaImage::new(4, 4);
        picture.put_pixel(1, 1, Rgba([mark, mark, mark, 255]));
        picture.save(format!("{}/a.png", place.dir)).expect("it saves");
        let result = place.ok("read_file", json!({"path": "a.png"})).await;
        let shown = decoded(result.images()[0].data());
        assert_eq!([shown[(1, 1)], shown[(0, 0)]], [Rgb([mark; 3]), Rgb([background; 3])]);
    }
}
