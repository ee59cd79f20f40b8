/* volk comes as source. Included from a system folder, it is spared this project's warnings. */
#define VOLK_IMPLEMENTATION
#include <volk.h>
