/* The symbols of cc/exports.lds, and the one that kernel_simulation.h declares. */
{ global: TsoAccelerate; TsoAcceleratedOps; TsoSetSimulatedThreadCount; local: *; };
