// A C API that overrides TensorFlow's sparse CPU kernels with this library's, for any host
// language.
#ifndef TSO_ACCELERATE_ACCELERATE_H_
#define TSO_ACCELERATE_ACCELERATE_H_

#ifdef __cplusplus
extern "C" {
#endif

// Overrides the kernels that TensorFlow creates after this call. Returns null on success. On
// failure, changes nothing and returns the error message. Call it after the library has loaded. It
// is thread-safe and idempotent.
__attribute__((visibility("default"))) const char* TsoAccelerate(void);

// Returns the space-separated names of the overridden ops.
__attribute__((visibility("default"))) const char* TsoAcceleratedOps(void);

#ifdef __cplusplus
}
#endif

#endif  // TSO_ACCELERATE_ACCELERATE_H_
