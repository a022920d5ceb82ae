//! The tier on real files.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;

use rustix::fs::{CWD, FileType, Mode};

use super::folder::SUBFOLDER;
use super::format::{FileKind, HEADER_BYTES, PIECE_BYTES, RECORD_BYTES, mend_checksum};
use super::*;
use crate::cache::directory::Directory;
use crate::memory::Span;
use crate::sys::random::mix;

/// A namespace's name and the size of its chunks.
type Namespace = (&'static str, usize);

const SMALL: Namespace = ("small", 4096);
const TWIN: Namespace = ("twin", 4096);
const ODD: Namespace = ("odd", 20_001);
const SMALL_SLOT_BYTES: usize = 4096 + RECORD_BYTES;

fn key(number: u64) -> Key {
    std::array::from_fn(|index| number.to_le_bytes()[index % 8])
}

fn contents((name, chunk_bytes): Namespace, number: u64) -> Vec<u8> {
    let words = (0..).map(|index| mix(number << 32 | (name.len() as u64) << 24 | index).to_le_bytes());
    words.flatten().take(chunk_bytes).collect()
}

/// Each entry but the first is the child of the one before it.
fn chain(numbers: Range<u64>, memory: &mut [Vec<u8>]) -> Vec<DiskChunk> {
    let chunks = numbers.zip(memory).map(|(number, bytes)| {
        let span = Span { address: bytes.as_mut_ptr() as usize, len: bytes.len(), on_gpu: false };
        // SAFETY: each test keeps the memory until the tier has let go of it.
        let memory = unsafe { ValidSpan::new(span) };
        DiskChunk { key: key(number), parent: (number % 1000 != 0).then(|| key(number - 1)), memory }
    });
    chunks.collect()
}

struct TestFolder {
    /// The tier creates it.
    root: PathBuf,
    _parent: tempfile::TempDir,
}

impl TestFolder {
    fn new() -> Self {
        let parent = tempfile::tempdir().unwrap();
        Self { root: parent.path().join("a disk"), _parent: parent }
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(SUBFOLDER).join(name)
    }

    fn files(&self) -> Vec<PathBuf> {
        fs::read_dir(self.path("")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    fn start(&self, capacity_bytes: usize) -> TestTier {
        let digester = KeyDigester::from_seed(1);
        let tier = DiskTier::start(&self.root, capacity_bytes, digester).unwrap();
        TestTier { tier, directory: DirectoryWriter::new(digester).unwrap() }
    }

    fn open(&self, capacity_bytes: usize) -> TestTier {
        let mut disk = self.start(capacity_bytes);
        disk.settle();
        disk
    }
}

struct TestTier {
    tier: DiskTier,
    directory: DirectoryWriter,
}

impl TestTier {
    /// The events until the threads have nothing to do. The clock stands still, so that a slow machine loses nothing.
    fn settle(&mut self) -> Vec<DiskEvent> {
        let (mut events, deadline_ns) = (Vec::new(), now_ns() + 60_000_000_000);
        loop {
            events.extend(self.tier.poll(0, &mut self.directory));
            let DiskTier { reads, overdue_reads, clears, .. } = &self.tier;
            if self.tier.can_write() && reads.is_empty() && overdue_reads.is_empty() && clears.is_empty() {
                return events;
            }
            assert!(now_ns() < deadline_ns);
            wait_readable(self.tier.as_fd(), deadline_ns);
        }
    }

    fn start_write(&mut self, (name, chunk_bytes): Namespace, chunks: &[DiskChunk]) {
        self.tier.write((name, ChunkFormat { chunk_bytes, digest: [1; 32] }), chunks, 0, &mut self.directory);
    }

    fn write(&mut self, namespace: Namespace, numbers: Range<u64>) {
        let mut memory = Vec::from_iter(numbers.clone().map(|number| contents(namespace, number)));
        self.start_write(namespace, &chain(numbers, &mut memory));
        assert_eq!(self.settle(), [DiskEvent::Written]);
    }

    /// Those of the entries that the index has, which the directory must list too.
    fn listed(&self, (name, _): Namespace, numbers: Range<u64>) -> Vec<u64> {
        let directory = Directory::join(self.directory.file()).unwrap();
        let is_listed = |&number: &u64| {
            let is_found = self.tier.find(name, &key(number)).is_some();
            assert_eq!(directory.prefix_len(name, &[key(number)]), usize::from(is_found));
            is_found
        };
        numbers.filter(is_listed).collect()
    }

    /// Those of the entries that can be read. Their bytes must be right, and the others must be listed no more.
    fn read(&mut self, namespace: Namespace, numbers: Range<u64>) -> Vec<u64> {
        let mut memory = vec![vec![0; namespace.1]; numbers.clone().count()];
        let mut chunks = chain(numbers.clone(), &mut memory);
        chunks.retain(|chunk| self.tier.find(namespace.0, &chunk.key).is_some());
        self.tier.read(namespace.0, &chunks, 0);
        let (events, listed) = (self.settle(), self.listed(namespace, numbers.clone()));
        let whole = events.iter().filter(|event| matches!(event, DiskEvent::Read { is_whole: true, .. }));
        assert_eq!((events.len(), whole.count()), (chunks.len(), listed.len()));
        for &number in &listed {
            assert!(memory[(number - numbers.start) as usize] == contents(namespace, number), "WRONG BYTES");
        }
        listed
    }

    fn file(&self, kind: FileKind, (name, _): Namespace) -> String {
        kind.name(self.tier.index.header(name).unwrap().file_id)
    }
}

fn all(numbers: Range<u64>) -> Vec<u64> {
    numbers.collect()
}

/// Opening it for reading hangs until `end_hang`.
fn make_hang(path: &Path) {
    rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0).unwrap();
}

fn end_hang(path: &Path) {
    let _writer = File::options().read(true).write(true).open(path).unwrap();
    fs::remove_file(path).unwrap();
}

#[test]
fn entries_of_every_size_outlive_the_tier_and_only_their_owner_can_read_them() {
    let namespaces = [("1", 1), SMALL, ODD, ("piece", PIECE_BYTES), ("pieces/../\n", 2 * PIECE_BYTES + 4097)];
    let folder = TestFolder::new();
    let mut disk = folder.open(1 << 30);
    for namespace in namespaces {
        disk.write(namespace, 0..2);
        disk.write(namespace, 1..3);
    }
    drop(disk);
    fs::set_permissions(folder.path(""), fs::Permissions::from_mode(0o755)).unwrap();

    let mut disk = folder.open(1 << 30);
    for namespace in namespaces {
        assert_eq!(disk.read(namespace, 0..4), all(0..3));
        assert_eq!(disk.tier.format(namespace.0), Some(ChunkFormat { chunk_bytes: namespace.1, digest: [1; 32] }));
        assert_eq!([0, 1].map(|number| disk.tier.find(namespace.0, &key(number))), [Some(None), Some(Some(key(0)))]);
    }
    assert_eq!(disk.tier.status(), TierStatus { capacity_bytes: 1 << 30, hits: 15, ..TierStatus::default() });
    for path in folder.files().into_iter().chain([folder.path(""), folder.root.clone()]) {
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o077, 0, "{path:?}");
    }
}

#[test]
fn namespaces_share_the_capacity_and_every_listed_entry_is_on_disk() {
    const CAPACITY_BYTES: usize = 400_000;
    let (folder, namespaces) = (TestFolder::new(), [SMALL, ODD, ("large", 70_000)]);
    let mut disk = folder.open(CAPACITY_BYTES);
    for step in 0..150 {
        let (namespace, start) = (namespaces[(step / 25 + mix(step) % 4 / 3) as usize % 3], mix(!step) % 120);
        let numbers = start..start + 1 + mix(step) / 4 % (80_000 / namespace.1 as u64);
        disk.write(namespace, numbers.clone());
        numbers.filter(|_| step % 3 == 0).for_each(|number| _ = disk.tier.touch(namespace.0, &key(number)));
        let len: u64 = folder.files().iter().map(|path| fs::metadata(path).unwrap().len()).sum();
        assert!(len as usize <= CAPACITY_BYTES + 3 * HEADER_BYTES && (step < 25 || len > 300_000), "{step}: {len}");
        if step % 10 == 0 {
            let listed = namespaces.map(|namespace| disk.listed(namespace, 0..140));
            if step % 30 == 0 {
                drop(disk);
                disk = folder.open(CAPACITY_BYTES);
            }
            assert_eq!(namespaces.map(|namespace| disk.read(namespace, 0..140)), listed);
        }
    }
    assert_eq!(disk.tier.status().errors, 0);
}

#[test]
fn a_scan_leaves_what_is_used_and_a_chain_loses_its_tail_first() {
    let folder = TestFolder::new();
    let mut disk = folder.open(40 * SMALL_SLOT_BYTES);
    disk.write(SMALL, 0..10);
    disk.write(SMALL, 1000..1030);
    (0..10).for_each(|number| assert!(disk.tier.touch(SMALL.0, &key(number))));
    disk.write(SMALL, 2000..2005);
    assert_eq!(disk.listed(SMALL, 1000..1030), all(1000..1025));

    (3..20).for_each(|start| disk.write(TWIN, 1000 * start..1000 * start + 5));
    (0..20).for_each(|part| disk.write(TWIN, 4 * part..4 * part + 4));
    assert_eq!((disk.read(SMALL, 0..10), disk.read(TWIN, 0..80)), (all(0..10), all(0..30)));

    disk.write(("larger than the disk", 50 * SMALL_SLOT_BYTES), 0..1);
    assert_eq!(disk.tier.namespaces().map(|namespace| namespace.disk_entries).sum::<u64>(), 40);
}

#[test]
fn a_chain_that_was_cut_short_grows_again_once_there_is_room() {
    let folder = TestFolder::new();
    let mut disk = folder.open(20 * SMALL_SLOT_BYTES);
    disk.write(TWIN, 0..10);
    (0..10).for_each(|number| assert!(disk.tier.touch(TWIN.0, &key(number))));
    [0..10, 10..14].into_iter().for_each(|numbers| disk.write(SMALL, numbers));
    assert_eq!(disk.listed(SMALL, 0..20), all(0..10));
    disk.tier.clear(Some(TWIN.0), &mut disk.directory);
    disk.settle();
    [10..14, 14..20].into_iter().for_each(|numbers| disk.write(SMALL, numbers));
    assert_eq!(disk.read(SMALL, 0..20), all(0..20));
}

#[test]
fn a_clear_goes_on_past_a_file_that_it_cannot_read_and_names_it() {
    let folder = TestFolder::new();
    let mut disk = folder.open(1 << 20);
    disk.write(SMALL, 0..1);
    let unreadable = FileKind::Index.name(0);
    fs::create_dir(folder.path(&unreadable)).unwrap();
    disk.tier.clear(None, &mut disk.directory);
    assert!(matches!(&disk.settle()[..], [DiskEvent::Cleared(Err(error))] if error.to_string().contains(&unreadable)));
    assert_eq!(folder.files(), [folder.path(unreadable)]);
}

#[test]
fn the_oldest_entries_still_go_first_after_a_restart_and_a_smaller_capacity_cuts_the_files() {
    let folder = TestFolder::new();
    let mut disk = folder.open(40 * SMALL_SLOT_BYTES);
    (0..5).for_each(|start| disk.write(SMALL, 1000 * start..1000 * start + 10));
    drop(disk);
    let mut disk = folder.open(40 * SMALL_SLOT_BYTES);
    disk.write(SMALL, 5000..5010);
    assert_eq!(
        Vec::from_iter((0..6).map(|start| disk.read(SMALL, 1000 * start..1000 * start + 10).len())),
        [0, 0, 10, 10, 10, 10]
    );
    drop(disk);

    let mut disk = folder.open(20 * SMALL_SLOT_BYTES);
    assert_eq!(disk.read(SMALL, 0..6000).len(), 20);
    assert_eq!(fs::metadata(folder.path(disk.file(FileKind::Chunks, SMALL))).unwrap().len(), 20 * 4096);
}

#[test]
fn files_that_are_truncated_flipped_or_swapped_cost_hits_and_nothing_else() {
    let mut hit_counts = BTreeSet::new();
    for seed in 0..80 {
        let (folder, random) = (TestFolder::new(), mix(seed + 1));
        let mut disk = folder.open(1 << 20);
        [SMALL, TWIN, ODD].into_iter().for_each(|namespace| disk.write(namespace, 0..4));
        let kind = [FileKind::Index, FileKind::Chunks][seed as usize % 2];
        let [path, twin] = [SMALL, TWIN].map(|namespace| folder.path(disk.file(kind, namespace)));
        let mut bytes = fs::read(&path).unwrap();
        let at = random as usize % bytes.len();
        let (start, slot_bytes) = if kind == FileKind::Index { (HEADER_BYTES, RECORD_BYTES) } else { (0, 4096) };
        let most_lost = match seed / 2 % 5 {
            0 => fs::write(&path, &bytes[..at]).map(|()| 4),
            1 => fs::remove_file(&path).map(|()| 4),
            2 => fs::rename(&twin, &path).and_then(|()| fs::write(&twin, bytes)).map(|()| 8),
            3 => {
                bytes[at] ^= 1 << (random >> 61);
                fs::write(&path, bytes).map(|()| if at < start { 4 } else { 1 })
            }
            _ => {
                bytes[start..][..2 * slot_bytes].rotate_left(slot_bytes);
                fs::write(&path, bytes).map(|()| 2)
            }
        };
        // A running tier has the index in memory, and only a restart reads it.
        if kind == FileKind::Index || seed / 10 % 2 == 0 {
            drop(disk);
            disk = folder.open(1 << 20);
        }
        let hits = disk.read(SMALL, 0..4).len() + disk.read(TWIN, 0..4).len();
        assert!((8 - most_lost.unwrap()..8).contains(&hits), "{seed}: {hits}");
        hit_counts.insert(hits);

        [SMALL, TWIN].into_iter().for_each(|namespace| disk.write(namespace, 0..4));
        drop(disk);
        let mut disk = folder.open(1 << 20);
        assert_eq!([SMALL, TWIN, ODD].map(|namespace| disk.read(namespace, 0..4).len()), [4; 3], "{seed}");
        assert_eq!(folder.files().len(), 6);
    }
    assert!(hit_counts.len() >= 4, "{hit_counts:?}");
}

#[test]
fn pieces_of_a_chunk_cannot_change_places() {
    let (folder, namespace) = (TestFolder::new(), ("pieces", 2 * PIECE_BYTES));
    let mut disk = folder.open(1 << 30);
    disk.write(namespace, 0..1);
    let mut bytes = contents(namespace, 0);
    bytes.rotate_left(PIECE_BYTES);
    fs::write(folder.path(disk.file(FileKind::Chunks, namespace)), bytes).unwrap();
    assert_eq!((disk.read(namespace, 0..1), disk.tier.status().errors), (vec![], 1));
}

#[test]
fn clearing_lasts_and_spares_what_is_not_ours() {
    let folder = TestFolder::new();
    let mut disk = folder.open(1 << 20);
    [SMALL, TWIN, ODD].into_iter().for_each(|namespace| disk.write(namespace, 0..2));
    let [index, chunks] = [FileKind::Index, FileKind::Chunks].map(|kind| folder.path(disk.file(kind, ODD)));
    drop(disk);
    let mut newer = fs::read(&index).unwrap();
    newer[8] = 2;
    mend_checksum(&mut newer[..HEADER_BYTES], 0);
    fs::write(&index, &newer).unwrap();
    let mut foreign = ["notes", "1.index", "+000000000000001.chunks"].map(|name| folder.path(name)).to_vec();
    foreign.iter().for_each(|path| fs::write(path, "text").unwrap());
    foreign.extend([index.clone(), chunks]);

    // The first comes before the folder has been read, and the second while a write and a read are under way.
    let mut disk = folder.start(1 << 20);
    disk.tier.clear(Some(TWIN.0), &mut disk.directory);
    assert_eq!(disk.settle(), [DiskEvent::Opened, DiskEvent::Cleared(Ok(()))]);
    assert_eq!([SMALL, TWIN, ODD].map(|namespace| disk.read(namespace, 0..2).len()), [2, 0, 0]);
    let mut memory = vec![vec![0; SMALL.1]; 2];
    let chunks = chain(1..3, &mut memory);
    disk.tier.read(SMALL.0, &chunks[..1], 0);
    disk.start_write(SMALL, &chunks[1..]);
    disk.tier.clear(None, &mut disk.directory);
    let events = disk.settle();
    assert!(matches!(
        events[..],
        [DiskEvent::Read { is_whole: false, .. }, DiskEvent::Written, DiskEvent::Cleared(Ok(()))]
    ));
    assert_eq!(disk.listed(SMALL, 0..3), []);
    drop(disk);

    assert_eq!(folder.open(1 << 20).tier.namespaces().count(), 0);
    assert_eq!(BTreeSet::from_iter(folder.files()), BTreeSet::from_iter(foreign));
    assert_eq!(fs::read(index).unwrap(), newer);
}

#[test]
fn a_folder_that_is_taken_or_is_none_is_refused() {
    let refusal = |folder: &TestFolder| {
        let mut disk = folder.start(1 << 20);
        wait_readable(disk.tier.as_fd(), NEVER);
        disk.tier.wait_until_open(&mut disk.directory).unwrap_err()
    };
    let folder = TestFolder::new();
    let _first = folder.open(1 << 20);
    assert_eq!(refusal(&folder).kind(), ErrorKind::AddressInUse);
    fs::write(folder.path("file"), "").unwrap();
    assert_eq!(
        refusal(&TestFolder { root: folder.path("file"), ..TestFolder::new() }).kind(),
        ErrorKind::InvalidArgument
    );
}

#[test]
fn a_disk_that_hangs_gives_the_memory_back_and_never_touches_it_again() {
    let folder = TestFolder::new();
    let mut disk = folder.open(1 << 20);
    disk.write(SMALL, 0..1);
    disk.write(TWIN, 0..2);
    let mut memory = vec![vec![0; SMALL.1]; 3];
    let chunks = chain(0..3, &mut memory);
    let [stuck_chunks, stuck_index] =
        [disk.file(FileKind::Chunks, SMALL), FileKind::Index.name(0)].map(|name| folder.path(name));
    fs::remove_file(&stuck_chunks).unwrap();
    [&stuck_chunks, &stuck_index].into_iter().for_each(|path| make_hang(path));

    disk.tier.clear(Some("another"), &mut disk.directory);
    disk.start_write(TWIN, &chunks[2..]);
    disk.tier.read(SMALL.0, &chunks[..1], 0);
    assert_eq!((disk.tier.poll(0, &mut disk.directory), disk.tier.deadline_ns()), (vec![], DISK_TIMEOUT_NS));
    // Another read that ends shows that the disk is only busy.
    disk.tier.read(TWIN.0, &chunks[1..2], 0);
    wait_readable(disk.tier.as_fd(), NEVER);
    let events = disk.tier.poll(DISK_TIMEOUT_NS, &mut disk.directory);
    assert!(matches!(events[..], [DiskEvent::Read { is_whole: true, .. }, DiskEvent::Written]));
    assert_eq!(disk.tier.deadline_ns(), 2 * DISK_TIMEOUT_NS);
    let events = disk.tier.poll(2 * DISK_TIMEOUT_NS, &mut disk.directory);
    assert!(matches!(events[..], [DiskEvent::Read { is_whole: false, .. }]));
    assert!(!disk.tier.can_read());

    [&stuck_chunks, &stuck_index].into_iter().for_each(|path| end_hang(path));
    assert_eq!(disk.settle(), [DiskEvent::Cleared(Ok(()))]);
    assert_eq!((disk.tier.can_read(), disk.listed(SMALL, 0..1), disk.read(TWIN, 0..3)), (true, vec![0], all(0..2)));
    disk.write(TWIN, 0..3);
    assert_eq!(disk.read(TWIN, 0..3), all(0..3));
}

#[test]
fn a_revoked_read_leaves_the_memory_alone() {
    let folder = TestFolder::new();
    let mut disk = folder.open(1 << 20);
    disk.write(SMALL, 0..2);
    let (header, mut memory) = (disk.tier.index.header(SMALL.0).unwrap(), vec![vec![0; SMALL.1]; 2]);
    let transfers = Vec::from_iter(chain(0..2, &mut memory).iter().map(|chunk| {
        ChunkTransfer::new(header, &disk.tier.index.find(header.file_id, &chunk.key).unwrap().1.record, chunk.memory)
    }));
    let [run] = &FileRun::split(header, (0..).zip(&transfers))[..] else { panic!("neighbours are read together") };
    transfers[0].revoke();
    run.read(&File::open(folder.path(disk.file(FileKind::Chunks, SMALL))), &mut transfer::PieceBuffer::new().unwrap());
    assert!(memory == [vec![0; SMALL.1], contents(SMALL, 1)] && transfers[0].checksum().is_err());
}

#[test]
fn a_disk_that_takes_no_writes_loses_no_more_than_one_write_would_evict() {
    let folder = TestFolder::new();
    let mut disk = folder.open(20 * SMALL_SLOT_BYTES);
    disk.write(SMALL, 0..20);
    let index = folder.path(disk.file(FileKind::Index, SMALL));
    fs::remove_file(&index).and_then(|()| fs::create_dir(&index)).unwrap();
    (1..10).for_each(|start| disk.write(SMALL, 1000 * start..1000 * start + 2));
    assert_eq!((disk.tier.namespaces().count(), disk.read(SMALL, 0..20)), (1, all(0..18)));
    assert!(disk.tier.status().errors >= 9);
}

#[test]
fn padding_has_nothing_of_earlier_chunks() {
    let folder = TestFolder::new();
    let mut disk = folder.open(1 << 20);
    disk.write(ODD, 0..1);
    disk.write(("1", 1), 0..2);
    let mut padding = [1; 4095];
    let chunks = File::open(folder.path(disk.file(FileKind::Chunks, ("1", 1)))).unwrap();
    assert!([1, 4097].into_iter().all(|at| chunks.read_exact_at(&mut padding, at).is_ok() && padding == [0; 4095]));
}
