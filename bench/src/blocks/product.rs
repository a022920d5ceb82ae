//! What copies cost a model: the time of a cuBLAS matrix product while they run beside it.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use spinlane::{Buffer, Device};

use super::cases::Case;
use super::cuda::Queue;
use super::setup::{CopySetup, Load, Method, Scatter};
use crate::harness::{Report, alternate};

const LIBRARIES: [&CStr; 3] = [c"libcublas.so.13", c"libcublas.so.12", c"libcublas.so"];
/// A layer of Llama 3 8B: its gate and up projections, in half precision.
const HIDDEN: usize = 4096;
const PROJECTED: usize = 28672;
/// With many tokens the product is bound by arithmetic, and with few by memory.
const PHASES: [(&str, usize); 2] = [("prefill", MAX_TOKENS), ("decode", 64)];
const MAX_TOKENS: usize = 2048;
const WINDOW: Duration = Duration::from_millis(15);
/// Launches block once a stream has about a thousand waiting.
const MAX_PRODUCTS: u32 = 256;

type Handle = *mut c_void;
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int,
    *const f32, *const u8, c_int, c_int, *const u8, c_int, c_int,
    *const f32, *mut u8, c_int, c_int, c_int, c_int,
) -> c_int;

/// cuBLAS and its handle last as long as the process.
struct MatrixProduct {
    queue: Queue,
    handle: Handle,
    gemm: Gemm,
    /// The weights, the input and the output.
    matrices: [Buffer; 3],
}

impl MatrixProduct {
    fn load(setup: &mut CopySetup, device: Device) -> Result<Option<Self>> {
        // SAFETY: the names end with a zero, and cuBLAS is safe to load.
        let open = |name: &CStr| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        let Some(library) = LIBRARIES.into_iter().map(open).find(|library| !library.is_null()) else { return Ok(None) };
        let find = |name: &CStr| {
            // SAFETY: the library is open, and the name ends with a zero.
            let symbol = unsafe { libc::dlsym(library, name.as_ptr()) };
            (!symbol.is_null()).then_some(symbol).with_context(|| format!("cuBLAS lacks {name:?}"))
        };
        let (queue, mut handle) = (Queue::new(true)?, null_mut());
        // SAFETY: these are the functions' types, and the first writes one handle.
        let gemm: Gemm = unsafe {
            let create: unsafe extern "C" fn(&mut Handle) -> c_int = std::mem::transmute(find(c"cublasCreate_v2")?);
            let set_stream: unsafe extern "C" fn(Handle, *mut c_void) -> c_int =
                std::mem::transmute(find(c"cublasSetStream_v2")?);
            ensure!(create(&mut handle) == 0 && set_stream(handle, queue.stream.cast()) == 0, "cuBLAS did not start");
            std::mem::transmute::<*mut c_void, Gemm>(find(c"cublasGemmEx")?)
        };
        // Zeros would draw less power than real weights, and run faster.
        let noise: Vec<u8> =
            (0..1 << 22).flat_map(|_| (setup.random() as u16 & 0x8fff | 0x2000).to_le_bytes()).collect();
        let [weights, input, output] =
            [HIDDEN * PROJECTED, HIDDEN * MAX_TOKENS, PROJECTED * MAX_TOKENS].map(|elements| {
                let mut matrix = Buffer::zeroed(device, (2 * elements).next_multiple_of(noise.len()))?;
                (0..matrix.len()).step_by(noise.len()).try_for_each(|offset| matrix.write(offset, &noise))?;
                anyhow::Ok(matrix)
            });
        Ok(Some(Self { queue, handle, gemm, matrices: [weights?, input?, output?] }))
    }

    fn launch(&self, tokens: usize, products: u32) -> Result<()> {
        const TRANSPOSED: c_int = 1;
        const HALF: c_int = 2;
        const COMPUTE_32F: c_int = 68;
        const ANY_ALGORITHM: c_int = -1;
        let [weights, input, output] = self.matrices.each_ref().map(Buffer::as_ptr);
        let [m, n, k] = [PROJECTED, tokens, HIDDEN].map(|size| size as c_int);
        self.queue.mark_start()?;
        for _ in 0..products {
            // SAFETY: the matrices have these sizes, and outlive the queue.
            #[rustfmt::skip]
            let status = unsafe {
                (self.gemm)(
                    self.handle, TRANSPOSED, 0, m, n, k,
                    &1.0, weights, HALF, k, input, HALF, k,
                    &0.0, output, HALF, m, COMPUTE_32F, ANY_ALGORITHM,
                )
            };
            ensure!(status == 0, "cublasGemmEx failed with status {status}");
        }
        self.queue.mark_end()
    }

    /// How many products fill a window.
    fn calibrate(&self, tokens: usize) -> Result<u32> {
        for _ in 0..2 {
            self.launch(tokens, 4)?;
            self.queue.await_end()?;
        }
        Ok(((4.0 * WINDOW.div_duration_f64(self.queue.elapsed()?)) as u32).clamp(1, MAX_PRODUCTS))
    }

    /// Copies back to back until the products have run. Returns the copies, and how long they took.
    fn copy_beside(&self, setup: &mut CopySetup, scatter: &Scatter, method: Method) -> Result<(usize, Duration)> {
        let (start, mut copies) = (Instant::now(), 0);
        while !self.queue.has_ended()? {
            setup.copy(scatter, method)?;
            copies += 1;
        }
        Ok((copies, start.elapsed()))
    }
}

/// A row's time is that of one product, and its floor the same with no copy beside it.
pub(super) fn run(
    setup: &mut CopySetup,
    device: Device,
    loads: &[Load],
    caps: &[u32],
    report: &mut Report,
) -> Result<()> {
    let Some(product) = MatrixProduct::load(setup, device)? else {
        return report.skip("product", "put the folder of libcublas.so on LD_LIBRARY_PATH");
    };
    let settings = [Case::Default, Case::Kernel, Case::CopyEngine].into_iter().flat_map(|case| case.settings(caps));
    let peers = setup.peers().into_iter().chain([("contiguous", Method::Contiguous)]);
    let methods: Vec<_> = settings.chain(peers.map(|(name, method)| (name.into(), method))).collect();
    for (phase, tokens) in PHASES {
        let products = product.calibrate(tokens)?;
        for &load in loads {
            let (scatter, mut moved) = (setup.scatter(load)?, vec![(0, Duration::ZERO); methods.len()]);
            let timings = alternate(setup.time, methods.len() + 1, |contender, _, samples| {
                product.launch(tokens, products)?;
                if let Some(&(_, method)) = methods.get(contender) {
                    let (copies, time) = product.copy_beside(setup, &scatter, method)?;
                    moved[contender] = (moved[contender].0 + copies, moved[contender].1 + time);
                }
                product.queue.await_end()?;
                samples.push(product.queue.elapsed()? / products);
                Ok(())
            })?;
            let alone = timings[methods.len()];
            for (((name, _), &timing), (copies, time)) in methods.iter().zip(&timings).zip(moved) {
                let row = load.row("product", timing).floor(alone).with("phase", phase).with("method", name.as_str());
                let row = row.with("slowdown_percent", 100.0 * (timing.p50_ns / alone.p50_ns - 1.0));
                report.row(&row.with("gb_per_s", (copies * load.bytes()) as f64 / time.as_nanos() as f64))?;
            }
        }
    }
    Ok(())
}
