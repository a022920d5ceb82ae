//! The rules of `docs/architecture.md` about the engine's source. They rely on its being formatted.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// From the top down. A folder may use those on later lines, and none on its own.
const LAYERS: &[&[&str]] = &[
    &["api"],
    &["runtime"],
    &["cache"],
    &["relay", "rpc", "blocks", "store", "metrics"],
    &["resources"],
    &["ops"],
    &["copy"],
    &["kv"],
    &["memory"],
    &["threads"],
    &["net"],
    &["sys"],
    &["error"],
];
const MAX_METHOD_LINES: usize = 900;

/// The engine's modules by their paths, such as `relay::wire::frame`, without tests and comments.
fn modules() -> BTreeMap<String, String> {
    fn files(folder: &Path) -> Vec<PathBuf> {
        let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
        entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../engine/src");
    let sources = files(&root).into_iter().filter(|path| path.extension().is_some_and(|extension| extension == "rs"));
    let modules = sources.map(|path| {
        let name = path.strip_prefix(&root).unwrap().with_extension("").to_str().unwrap().replace('/', "::");
        let text = std::fs::read_to_string(&path).unwrap();
        let code = text.split("\nmod tests {").next().unwrap().lines().filter(|line| !line.trim().starts_with("//"));
        (name.trim_end_matches("::mod").to_owned(), Vec::from_iter(code).join("\n"))
    });
    let is_for_tests = |name: &str| name.split("::").any(|part| ["tests", "fuzzing", "simulator"].contains(&part));
    modules.filter(|(name, _)| name != "lib" && !is_for_tests(name)).collect()
}

/// The paths within the engine that a module names, up to any braces.
fn imports(name: &str, code: &str) -> Vec<String> {
    let parent = name.rsplit_once("::").map_or(String::new(), |(parent, _)| format!("{parent}::"));
    let words = code.split(|character: char| !character.is_alphanumeric() && !"_:".contains(character));
    let absolute = |word: &str| match word.split_once("::")? {
        ("crate", rest) => Some(rest.to_owned()),
        ("super", rest) => Some(format!("{parent}{rest}")),
        ("self", rest) => Some(format!("{name}::{rest}")),
        _ => None,
    };
    words.filter_map(absolute).collect()
}

#[test]
fn imports_point_down_the_layers() {
    let folder = |path: &str| path.split("::").next().unwrap().to_owned();
    let layer = |folder: &str| LAYERS.iter().position(|layer| layer.contains(&folder));
    let mut wrong = BTreeSet::new();
    for (name, code) in modules() {
        let own = layer(&folder(&name)).unwrap_or_else(|| panic!("{name} is in no layer"));
        for import in imports(&name, &code).into_iter().filter(|import| folder(import) != folder(&name)) {
            // A name that is in no layer is one of the crate's exports, which would hide where it is from.
            if layer(&folder(&import)).is_none_or(|other| other <= own) {
                wrong.insert(format!("{name} uses {import}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn the_relays_files_form_no_circle() {
    let mut relay = modules();
    relay.retain(|name, _| name.starts_with("relay::"));
    let file_of = |import: &String| relay.keys().rfind(|name| format!("{import}::").starts_with(&format!("{name}::")));
    let uses = |(name, code): (&String, &String)| {
        (
            name.clone(),
            BTreeSet::from_iter(imports(name, code).iter().filter_map(file_of).filter(|&used| used != name).cloned()),
        )
    };
    let mut left = BTreeMap::from_iter(relay.iter().map(uses));
    assert!(left["relay::endpoint::core"].contains("relay::endpoint::forms"));
    while let Some(leaf) = left.iter().find(|(_, used)| used.iter().all(|used| !left.contains_key(used))) {
        left.remove(&leaf.0.clone());
    }
    assert!(left.is_empty(), "these are in a circle, or use one: {:#?}", left.keys());
}

/// The name that follows `keyword` at the start of a line, past any visibility and generics.
fn name_after<'a>(line: &'a str, keyword: &str) -> Option<&'a str> {
    let line = if line.starts_with("pub") { line.split_once(' ')?.1 } else { line };
    let rest = line.strip_prefix(keyword)?;
    let rest = if rest.starts_with('<') { rest.split_once("> ")?.1 } else { rest.strip_prefix(' ')? };
    rest.split(|character: char| !character.is_alphanumeric()).next()
}

#[test]
fn no_two_types_share_a_name() {
    let mut homes = BTreeMap::<String, Vec<String>>::new();
    // A build without a library has stand-ins under the same names.
    for (module, code) in modules().into_iter().filter(|(module, _)| !module.ends_with("::absent")) {
        for name in
            code.lines().filter_map(|line| ["struct", "enum", "trait"].iter().find_map(|kind| name_after(line, kind)))
        {
            homes.entry(name.into()).or_default().push(module.clone());
        }
    }
    assert!(homes.contains_key("EndpointCore"));
    // These are public, and each of the modules `rpc`, `store` and `cache` may have its own.
    let public = ["Client", "ClientConfig", "Event", "Server", "ServerConfig", "Status"];
    homes.retain(|name, homes| {
        let folders = BTreeSet::from_iter(homes.iter().map(|home| home.split("::").next()));
        homes.len() > if public.contains(&name.as_str()) { folders.len() } else { 1 }
    });
    assert!(homes.is_empty(), "{homes:#?}");
}

#[test]
fn no_type_but_the_lane_has_too_many_methods() {
    let mut lines = BTreeMap::<String, usize>::new();
    for code in modules().values() {
        for block in code.split("\n}") {
            let mut from_impl = block.lines().skip_while(|line| !line.starts_with("impl"));
            if let Some(name) =
                from_impl.next().filter(|head| !head.contains(" for ")).and_then(|head| name_after(head, "impl"))
            {
                *lines.entry(name.into()).or_default() += from_impl.count();
            }
        }
    }
    assert!(lines.remove("Lane").is_some_and(|count| count > 100));
    lines.retain(|_, count| *count > MAX_METHOD_LINES);
    assert!(lines.is_empty(), "{lines:#?}");
}
