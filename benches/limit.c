// The least work that pads a batch: no checks, no options, and not even an allocation, since each
// call overwrites the last one's result. Rows must be dicts with the same keys in the same order,
// and their cells lists of small non-negative integers, or contiguous int64 arrays.

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

enum { MAX_COLUMNS = 4, MAX_ROWS = 1024, MAX_ELEMENTS = 1 << 20 };

static _Alignas(64) int64_t buffers[MAX_COLUMNS][MAX_ELEMENTS];
static PyObject *cells[MAX_COLUMNS][MAX_ROWS];

static inline int64_t read_integer(PyObject *integer) {
#if PY_VERSION_HEX >= 0x030C0000
    return PyUnstable_Long_CompactValue((PyLongObject *)integer);
#else
    return Py_SIZE(integer) * ((PyLongObject *)integer)->ob_digit[0];
#endif
}

// pad(rows, wrap) gives {key: wrap(array)}.
static PyObject *pad(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    PyObject *rows = args[0], *wrap = args[1], *keys[MAX_COLUMNS];
    npy_intp height = PyList_GET_SIZE(rows), width = 0;
    Py_ssize_t columns = PyDict_GET_SIZE(PyList_GET_ITEM(rows, 0));
    for (npy_intp row = 0; row < height; row++) {
        Py_ssize_t position = 0;
        for (int column = 0; column < columns; column++)
            PyDict_Next(PyList_GET_ITEM(rows, row), &position, &keys[column], &cells[column][row]);
    }
    int are_lists = PyList_Check(cells[0][0]);
#define LENGTH(cell) (are_lists ? PyList_GET_SIZE(cell) : PyArray_DIM((PyArrayObject *)(cell), 0))
    for (npy_intp row = 0; row < height; row++)
        width = Py_MAX(width, LENGTH(cells[0][row]));

    PyObject *batch = PyDict_New();
    for (int column = 0; column < columns; column++) {
        for (npy_intp row = 0; row < height; row++) {
            PyObject *cell = cells[column][row];
            int64_t *restrict out = buffers[column] + row * width;
            npy_intp length = LENGTH(cell);
            if (are_lists) {
                PyObject **items = ((PyListObject *)cell)->ob_item;
                for (npy_intp at = 0; at < length; at++)
                    out[at] = read_integer(items[at]);
            } else {
                memcpy(out, PyArray_DATA((PyArrayObject *)cell), length * sizeof *out);
            }
            memset(out + length, 0, (width - length) * sizeof *out);
        }
        npy_intp shape[] = {height, width};
        PyObject *array = PyArray_SimpleNewFromData(2, shape, NPY_INT64, buffers[column]);
        PyObject *tensor = PyObject_CallOneArg(wrap, array);
        PyDict_SetItem(batch, keys[column], tensor);
        Py_DECREF(array);
        Py_DECREF(tensor);
    }
    return batch;
}

static PyMethodDef functions[] = {{"pad", (PyCFunction)pad, METH_FASTCALL, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "limit", NULL, -1, functions};

PyMODINIT_FUNC PyInit_limit(void) {
    import_array();
    return PyModule_Create(&definition);
}
