//! Finding NIXL, doing without it, and leaving a process that has loaded it.

use std::os::fd::AsRawFd;

use spinlane::{ErrorKind, nixl_library};
use spinlane_tests::*;

use crate::hosts::{Host, Owner};

#[test]
fn without_the_library_the_error_says_how_to_get_it_and_the_rest_works() {
    isolated(nixl_library().unwrap().to_str().unwrap().to_owned(), |_, library| {
        // SAFETY: there is one thread.
        unsafe { std::env::set_var("SPINLANE_NIXL_LIB", "/nonexistent/libnixl_capi.so") };
        let mut node = Node::open(Driver::Caller);
        let error = node.lane.open(&Host::any().endpoint()).unwrap_err();
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("pip install nixl"), "{error}");
        let ticket = node.lane.put_blocking(node.endpoint, b"near", &patient()).unwrap();
        assert_eq!(Node::open(Driver::Caller).get(&ticket).unwrap(), b"near");
        // SAFETY: the engine's threads do not read the environment.
        unsafe { std::env::set_var("SPINLANE_NIXL_LIB", library) };
        node.lane.open(&Host::any().endpoint()).unwrap();
    });
}

#[test]
fn a_wheel_is_found_with_no_setting() {
    let library = nixl_library().unwrap();
    let packages = library.ancestors().nth(2).unwrap().to_str().unwrap().to_owned();
    isolated(packages, |_, packages| {
        // SAFETY: there is one thread.
        unsafe {
            std::env::remove_var("SPINLANE_NIXL_LIB");
            std::env::set_var("PYTHONPATH", &packages);
        }
        assert!(nixl_library().unwrap().starts_with(packages));
    });
}

#[test]
fn the_nixl_that_the_host_has_loaded_wins_and_then_the_wheel_for_its_cuda() {
    let (library, folder) = (nixl_library().unwrap().canonicalize().unwrap(), tempfile::tempdir().unwrap());
    let packages = folder.path();
    for wheel in [".nixl_cu12.mesonpy.libs", ".nixl_cu13.mesonpy.libs"] {
        std::os::unix::fs::symlink(library.parent().unwrap(), packages.join(wheel)).unwrap();
    }
    // Only their names are looked at.
    for runtime in ["libcudart.so.12.8.90", "libcudart-0a1b2c3d.so.13"] {
        std::fs::write(packages.join(runtime), "-").unwrap();
    }
    let text = |path: &std::path::Path| path.to_str().unwrap().to_owned();
    for (loaded, expected) in [
        (packages.join("libcudart.so.12.8.90"), packages.join(".nixl_cu12.mesonpy.libs")),
        (packages.join("libcudart-0a1b2c3d.so.13"), packages.join(".nixl_cu13.mesonpy.libs")),
        (library.with_file_name("libnixl.so"), library.parent().unwrap().into()),
    ] {
        isolated((text(packages), text(&loaded), text(&expected)), |_, (packages, loaded, expected)| {
            let file = std::fs::File::open(&loaded).unwrap();
            // SAFETY: there is one thread, and nothing touches the mapping.
            unsafe {
                std::env::remove_var("SPINLANE_NIXL_LIB");
                std::env::set_var("PYTHONPATH", packages);
                libc::mmap(std::ptr::null_mut(), 1, libc::PROT_READ, libc::MAP_PRIVATE, file.as_raw_fd(), 0);
            }
            let chosen = nixl_library().unwrap();
            assert!(chosen.starts_with(expected), "{chosen:?} beside {loaded}");
        });
    }
}

on_both_drivers!(a_process_exits_cleanly_with_its_endpoint_open_or_closed);

fn a_process_exits_cleanly_with_its_endpoint_open_or_closed(driver: Driver) {
    let mut owner = Owner::start(Host::any());
    for is_closed in [true, false, false, false] {
        isolated((driver, is_closed, owner.put(1, 5000), owner.put_long()), |_, (driver, is_closed, short, long)| {
            let mut node = Host::any().open(driver);
            assert_payload(&node.get(&short).unwrap(), 1, 5000);
            node.lane.get(0, node.endpoint, &long, vec![0; long.message_len()].into(), &patient()).unwrap();
            if !is_closed {
                // The engine's threads run on while the libraries' destructors do.
                std::process::exit(0);
            }
        });
    }
}
