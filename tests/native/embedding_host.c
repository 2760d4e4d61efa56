// A program that embeds Python, as uWSGI does. It runs the code in its one argument.
#include <Python.h>

int main(int, char** arguments) {
  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  PyConfig_SetBytesString(&config, &config.executable, arguments[0]);
  Py_InitializeFromConfig(&config);
  const int status = PyRun_SimpleString(arguments[1]);
  return Py_FinalizeEx() || status;
}
