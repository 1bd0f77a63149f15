/* The stand-in's libnvinfer or libtensorrt_rtx, which knows only its version. The numbers come from -D. */

#if MAJOR < 10 && !RTX
int getInferLibVersion(void) { return MAJOR * 1000 + MINOR * 100 + PATCH; }
#else
int getInferLibVersion(void) { return MAJOR * 10000 + MINOR * 100 + PATCH; }
int getInferLibMajorVersion(void) { return MAJOR; }
int getInferLibMinorVersion(void) { return MINOR; }
int getInferLibPatchVersion(void) { return PATCH; }
int getInferLibBuildVersion(void) { return BUILD; }
#endif

/* Not in the real library. It serves the stand-in's Python side under every version. */
#define TEXT(number) #number
#define DOTTED(a, b, c, d) TEXT(a) "." TEXT(b) "." TEXT(c) "." TEXT(d)
const char *standinVersion(void) { return DOTTED(MAJOR, MINOR, PATCH, BUILD); }
int standinCudaMajor(void) { return CUDA; }
