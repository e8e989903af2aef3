FROM template:superserve/python-ml
RUN pip install --no-cache-dir ipython ipykernel jupyterlab pillow
