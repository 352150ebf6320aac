/* Ops and kernels register themselves on loading. cc/accelerate/accelerate.h declares these. */
{ global: TsoAccelerate; TsoAcceleratedOps; local: *; };
